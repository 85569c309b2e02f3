"""Scores a release and its source on lm-eval's tasks, after `pip install lm-eval`.

python examples/lm_eval_release.py RELEASE SOURCE arc_easy hellaswag
"""

import sys

import lm_eval
from lm_eval.models.huggingface import HFLM

import ptq_cli

release, source, *tasks = sys.argv[1:]
for name, model in (("original", source), ("release", ptq_cli.load(release))):
    results = lm_eval.simple_evaluate(HFLM(model, tokenizer=source), tasks=tasks)["results"]
    for task in tasks:
        print(name, task, {key: value for key, value in results[task].items() if key != "alias"})
