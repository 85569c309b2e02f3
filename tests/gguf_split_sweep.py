"""GGUF tokenizers against llama-tokenize, over every split that llama.cpp names.

`python tests/gguf_split_sweep.py` runs every name. pytest runs a sample.
"""

import contextlib
import functools
import json
import random
import string
import sys
import tempfile
from collections import Counter
from pathlib import Path

import gguf
import regex
from llama_cpp import token_ids
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from ptq_cli import InputError
from ptq_cli.targets.gguf.splits import SPLITS
from ptq_cli.targets.gguf.tokenizer import GgufTokenizer

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
SINGLE_DIGITS = pre_tokenizers.Digits(individual_digits=True)
SHORT, LEAD, SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SIGNS, UPPER, LOWER = r"| ?[^\s\p{L}\p{N}]+", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = rf"{SHORT}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}{SIGNS}[\r\n]*{SPACES}"
GPT4O = rf"{LEAD}{UPPER}*{LOWER}+{SHORT}?|{LEAD}{UPPER}+{LOWER}*{SHORT}?|\p{{N}}{{1,3}}{SIGNS}[\r\n/]*{SPACES}"
DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    + SPACES
)
CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"

# llama.cpp's names for byte-level splits, with steps as the models spell them. Other names have ptq's own patterns.
STEPS = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": [LLAMA3, BYTES],
    "dbrx smaug-bpe glm4 chatglm-bpe": [pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True), BYTES],
    "gpt-2 phi-2 jina-es jina-de gigachat jina-v2-es jina-v2-de a.x-4.0 mellum modern-bert jina-v1-en jina-v2-code "
    "roberta-bpe exaone4 mpt olmo jais trillion granite-docling": [WORDS],
    "starcoder refact command-r smollm codeshell exaone minerva-7b": [SINGLE_DIGITS, WORDS],
    "qwen2 deepseek-r1-qwen kormo f2llmv2 stablelm2 megrez hunyuan solar-open grok-2": [
        LLAMA3.replace("{1,3}", ""),
        BYTES,
    ],
    "bailingmoe bailingmoe2 llada-moe": [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
        BYTES,
    ],
    "seed-coder": [rf"{SHORT}|{LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+{SPACES}", BYTES],
    "gpt-4o llama4 kanana2 minimax-m2": [GPT4O, BYTES],
    "deepseek-v3 hunyuan-dense joyai-llm": [r"\p{N}{1,3}", CJK, DEEPSEEK3, BYTES],
    "poro-chat bloom gpt3-finnish": [*SPLITS["poro-chat"].patterns, BYTES],
    "tiny_aya": [r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O, BYTES],
    "kimi-k2": [r"[\p{Han}]+|" + GPT4O.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]"), BYTES],
    "youtu": ["[\uac00-\ud7a3\u3131-\u318e]+|" + CJK, GPT4O.replace("{1,3}", ""), BYTES],
    "afmoe": [r"\p{Nd}+", r"(?=(\p{Nd}{3})+\z)", CJK, DEEPSEEK3, BYTES],
}
NAMES = {name: [*split.patterns, BYTES] for name, split in SPLITS.items()}
NAMES |= {name: steps for names, steps in STEPS.items() for name in names.split()}
SKIPS_MERGES = {*next(iter(STEPS)).split(), "tekken", "youtu"}
# The characters that the plan's note is about.
INEXACT = {
    "combining marks, and changes of case beyond ASCII": r"(?![A-Za-z])[\p{L}\p{M}]",
    "tildes": "~",
    "spaces beyond ASCII": "[\u00a0\u2009\u3000]",
    "digits beyond ASCII": r"(?![0-9])\p{N}",
}
SAMPLES = (
    "'s 'T 'll 're the Over NASA camelCase 7 2024 1234567 ... -> / naïve Élan Привет дождь λέξη "
    "\u0645\u0631\u062d\u0628\u0627 \u0663\u0664 नमस्ते สวัสดี 日本語 ひらがな 한국어 ½ € — “ 。 🙂 o\u0308"
)
PARTS = [
    *string.printable.replace("\x0b", "").replace("\x0c", ""),
    *SAMPLES.split(),
    *[" "] * 30,
    *("  ", " " * 9, "\n", "\n\n", "\r\n", "\u00a0", "\u2009", "\u3000"),
]
TEXT = "".join(random.Random(1).choices(PARTS, k=3000))


@functools.cache
def _vocabulary():
    """Its merges cross every border, so that a cut in another place gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES
    keys = {"special_tokens": ["</s>"], "initial_alphabet": BYTES.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=2000, max_token_length=10, **keys)
    tokenizer.train_from_iterator([TEXT[start : start + 30] for start in range(0, len(TEXT), 7)], trainer)
    return tokenizer.to_str()


def tokenizer_of(steps, skips_merges=False):
    tokenizer = Tokenizer.from_str(_vocabulary())
    steps = [pre_tokenizers.Split(Regex(each), "isolated") if isinstance(each, str) else each for each in steps]
    tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = pre_tokenizers.Sequence(steps), skips_merges
    return tokenizer


class _Settings(dict):
    stated = {}  # noqa: RUF012


def written(tokenizer, folder, name=None):
    """A file with just the tokenizer as ptq writes it, or under llama.cpp's `name`, and the notes."""
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    ours = GgufTokenizer(folder, _Settings(model_type="llama", vocab_size=tokenizer.get_vocab_size()))
    with contextlib.closing(gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")) as writer:
        ours.add_to(writer)
        if name:
            writer.kv_data[0]["tokenizer.ggml.pre"].value = name
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    return path, ours.notes


def outcome(name, folder):
    """Raises if ptq's file gives other tokens than the tokenizer, or if it refuses a split that llama.cpp follows."""
    tokenizer = tokenizer_of(NAMES[name], name in SKIPS_MERGES)
    try:
        file, notes = written(tokenizer, folder)
    except InputError:
        plain = TEXT.encode("ascii", "ignore").decode()
        theirs = token_ids(written(tokenizer_of([WORDS]), folder, name)[0], plain)
        assert theirs != tokenizer.encode(plain).ids, "refused, though llama.cpp follows it"
        return "refused: llama.cpp cuts plain ASCII elsewhere"
    left_out = [pattern for words, pattern in INEXACT.items() if any(words in note for note in notes)]
    text = regex.sub(left_out[0], "", TEXT) if left_out else TEXT
    found = token_ids(file, text)
    assert found == tokenizer.encode(text).ids, "other tokens than the tokenizer's"
    assert found == token_ids(written(tokenizer, folder, name)[0], text), "other tokens than under llama.cpp's name"
    return "equal, but for the characters in the plan's note" if left_out else "equal"


def main():
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            try:
                counts[outcome(name, Path(folder))] += 1
            except AssertionError as error:
                counts["failed"] += 1
                print(name, error)
    print(dict(counts))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
