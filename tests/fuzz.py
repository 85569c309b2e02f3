"""Seeded fuzzing of the readers, under a memory cap. Any error but ptq's own ends it with a traceback."""

import collections
import copy
import json
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import ptq_cli
from ptq_cli.base.errors import CheckError, InputError
from ptq_cli.pipeline.diff import diff
from ptq_cli.report.formats import spreadsheet
from ptq_cli.report.inspection import Inspector
from ptq_cli.report.page import html_page

source, release, scratch, reader = *map(Path, sys.argv[1:4]), sys.argv[4]
generator = random.Random(sys.argv[6] if sys.argv[6:] else reader)
ODD = [None, True, -1, 0, 1, 2, 7, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), "", "\0", "\ud800", "../x", "re:("]
ODD += ["F32", "I32", "e2m1", "coded", "real", "fp8", "a" * 5000, [], [0], [[]], [1] * 99, [2**40] * 2, {}, {"": {}}]
RECIPE = {
    "method": "mse",
    "scheme": "w4a16",
    "group_size": 32,
    "tensor_parallel": 1,
    "scales": {"norm": 2.5, "format": "float", "minimum": 0.001},
    "transforms": [{"kind": "hadamard"}],
    "ignore": ["*.o_proj"],
    "rules": [{"match": "re:.*down_proj", "scheme": "w8a16", "tile_size": [4, 4]}],
    "gates": {"max_size": "1GB", "min_coverage": "5%"},
}
YAML = [
    b"&a ",
    b"*a ",
    b"!!bool ",
    b"!!int ",
    b"!!float ",
    b"!!set ",
    b"!!binary ",
    b"? ",
    b"<<: ",
    b"\n",
    b"\t",
    b"[",
    b"%",
]


def mutated(tree):
    node = tree = copy.deepcopy(tree)
    while True:
        key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and generator.random() < 0.9):
            break
        node = node[key]
    node[key] = generator.choice(ODD)
    if generator.random() < 0.1:
        del node[key]
    return tree


def garbled(tree):
    if generator.random() < 0.7:
        return json.dumps(mutated(tree)).encode()
    text = json.dumps(tree).encode()
    at = generator.randrange(len(text))
    piece = generator.choice([generator.randbytes(2), b"", b"[" * 100_000, *YAML])
    return text[:at] + piece + text[at + generator.choice([0, 1, 9, len(text)]) :]


def page(folder):
    inspector = Inspector(folder)
    document = inspector.document(None, None)
    return html_page("", document, inspector.channel_ranges).encode(), spreadsheet(document).encode()


def attempts():
    if reader == "recipe":
        (scratch / "r.yaml").write_bytes(garbled(RECIPE))
        return [lambda: ptq_cli.quantize(source, scratch / "out", scratch / "r.yaml", device="cpu", dry_run=True)]
    names = {
        "index": "*.index.json",
        "manifest": "ptq_manifest.json",
        "config": "config.json",
        "header": "*.safetensors",
    }
    original = generator.choice(sorted(release.glob(names[reader])))
    folder, content = shutil.copytree(release, scratch / "copy", dirs_exist_ok=True), original.read_bytes()
    if reader == "header":
        end = 8 + int.from_bytes(content[:8], "little")
        text = garbled(json.loads(content[8:end]))
        length = generator.choice([len(text)] * 9 + [0, 2**26, 2**63])
        content = length.to_bytes(8, "little") + text + content[end:]
    else:
        tree = json.loads(content)
        part = {"config": "quantization_config", "manifest": generator.choice(["tensors", None])}.get(reader)
        content = json.dumps(tree | {part: mutated(tree[part])}).encode() if part else garbled(tree)
    (folder / original.name).write_bytes(content)
    if reader == "config":
        (folder / "ptq_manifest.json").unlink()
    return [
        lambda: ptq_cli.verify(folder, against=source, target="vllm", tensor_parallel=2, threads=1),
        lambda: ptq_cli.inspect(folder, tensor="0.mlp.up_proj"),
        lambda: page(folder),
        lambda: diff(release, folder, 1, 1, 1),
    ]


resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
outcomes = collections.Counter()
for _ in range(int(sys.argv[5])):
    for attempt in attempts():
        signal.alarm(30)
        try:
            attempt()
            outcomes["accepted"] += 1
        except (InputError, CheckError):
            outcomes["refused"] += 1
print(json.dumps(outcomes))
