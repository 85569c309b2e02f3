"""Tiny models with tokenizers of the kinds that real ones have."""

import codecs
import contextlib
import functools
import io
import itertools
import json

import pytest
import torch
import transformers
from support import tiny_model
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.tokenization_utils_base import generate_merges

import ptq_cli
from ptq_cli.targets.gguf.float_file import write_float

with contextlib.redirect_stdout(io.StringIO()):
    import this

PROSE = codecs.decode(this.s, "rot13")
AWKWARD = "It's 12345 o'CLOCK,  isn't it?\n\n\tnaïve  2024 CamelCase/path\r\n 日本語 🙂 x   \n"
TEMPLATE = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PICTURES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5], "do_image_splitting": False}
SPECIAL = ["<unk>", "<s>", "</s>"]
USUAL = {"llama": "llama-bpe", "mistral": "pieces", "qwen2": "qwen2", "qwen3": "qwen2", "mistral3": "tekken"}
USUAL |= dict.fromkeys(("gemma4", "gemma4_text"), "gemma pieces")


def trained(splitter, alphabet):
    """Merges are learnt across the splitter's borders, so that another splitter would give other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE, *[AWKWARD] * 9], trainer)
    return tokenizer


def byte_level(kind):
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer, words = trained(plain, plain.alphabet()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    llama3 = TikTokenConverter().pattern
    patterns = {"llama-bpe": llama3, "smaug-bpe": llama3, "qwen2": PRETOKENIZE_REGEX, "tekken": TEKKEN, "odd": r"\w+"}
    if kind == "removing":  # as OLMo 2 and Phi-4 spell Llama 3's
        steps = [pre_tokenizers.Split(Regex(llama3), "removed", invert=True), plain]
    elif kind in patterns:
        steps = [pre_tokenizers.Split(Regex(patterns[kind]), "isolated"), plain]
    else:
        steps = {"gpt-2": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}[kind]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.model.ignore_merges = kind in ("llama-bpe", "tekken")
    return tokenizer


def pieces(kind):
    """As transformers converts a SentencePiece model, in its present form or in Llama 2's."""
    learnt = trained(pre_tokenizers.Metaspace(), []).get_vocab()
    texts = [text for text in sorted(learnt, key=learnt.get)[3:] if not set(text) & set("\n\t日🙂")][:250]
    vocabulary = {text: i for i, text in enumerate([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *texts])}
    if kind == "gemma pieces":
        vocabulary["\t"] = vocabulary.pop("<0x09>")
    merges = generate_merges(vocabulary, {text: -index for text, index in vocabulary.items()})
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if kind == "pieces":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "gemma pieces":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


@functools.cache
def real_tokenizer(kind):
    inner = pieces(kind) if kind.endswith("pieces") else byte_level(kind)
    inner.add_tokens([AddedToken("<think>", normalized=False)])
    inner.add_special_tokens(["[IMG_BREAK]", "[IMG_END]"] * (kind == "tekken"))
    if kind in ("llama-bpe", "tekken") or kind.endswith("pieces"):
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special)


@pytest.fixture
def texts():
    return {"prose": PROSE, "awkward": AWKWARD, "template": TEMPLATE}


@pytest.fixture
def talker(tmp_path):
    """Saves a tiny model in which every tensor matters to the output."""
    numbers = itertools.count()

    def folder(family="llama", dtype=torch.bfloat16, tokenizer=None, edit=None, config=None, **settings):
        path = tmp_path / f"talker{next(numbers)}"
        model = tiny_model(family, **{"vocab_size": 520, "initializer_range": 0.1, "eos_token_id": 2} | settings)
        with torch.no_grad():
            for vector in (each for each in model.parameters() if each.ndim == 1):
                vector += 0.2 * torch.randn_like(vector)
            if edit:
                edit(model)
        model.to(dtype).save_pretrained(path)
        (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | (config or {})))
        real_tokenizer(tokenizer or USUAL.get(family, "gpt-2")).save_pretrained(path)
        if "vision_config" in settings or family == "gemma3":
            (path / "preprocessor_config.json").write_text(json.dumps(PICTURES | {"do_normalize": family != "gemma4"}))
        return path

    return folder


@pytest.fixture
def to_gguf(tmp_path):
    """Quantizes a source by recipe keys straight to a new file. Returns that, and the document."""
    numbers = itertools.count()

    def file(source, **keys):
        path = tmp_path / f"model{next(numbers)}.gguf"
        return path, ptq_cli.quantize(source, path, ptq_cli.Recipe(**keys), device="cpu")

    return file


@pytest.fixture
def float_gguf():
    def file(source):
        """The checkpoint as it is, like llama.cpp's converter."""
        write_float(source, path := source.with_suffix(".gguf"))
        return path

    return file


@pytest.fixture
def prose(tmp_path):
    """A recipe's `calibration` keys, for the models here."""
    (path := tmp_path / "prose.txt").write_text(PROSE * 4)
    return {"data": str(path), "samples": 12, "seq_len": 64, "self_written": 0}


@pytest.fixture
def exported(ptq, tmp_path):
    """The GGUF file of a release, and the command's JSON."""

    def export(folder, *flags):
        path = tmp_path / f"{folder.name}.gguf"
        done = ptq("export", folder, "--to", "gguf", "-o", path, "--json", *flags)
        assert done.code == 0, done.out
        return path, done.json

    return export
