"""The ways of splitting text into words that llama.cpp has built in, and finding a tokenizer's among them.

One split can be spelt in many ways, so a tokenizer is matched by what it does to a probe, and not by its steps.
"""

import itertools
import json
import random
import re
import string
from dataclasses import dataclass
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    skips_merges: bool = False
    """Whether a word that is in the vocabulary is taken whole."""
    inexact: str | None = None
    """The text that llama.cpp's simpler patterns may cut elsewhere."""

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


# The patterns are those in the tokenizer.json of the models that the names stand for.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SHORT, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_SHORT}|{_LEAD}\p{{L}}+|\p{{N}}"
_LLAMA3 = rf"{_WORDS}{{1,3}}{_SIGNS}[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_GPT4O = "|".join(f"{each}{_SHORT}?" for each in _CASED) + rf"|\p{{N}}{{1,3}}{_SIGNS}[\r\n/]*{_SPACES}"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN_AND_KANA, _HAN_AND_HANGUL = "[\u4e00-\u9fa5\u3040-\u30ff]+", "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_MARKED_WORDS = rf"{_SHORT}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+"
_HALVED_SPACES = "".join(rf"|\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)) + r"|\s{1,2}(?!\S)|\s"
_CASES, _WIDE_SPACES = "combining marks, and changes of case beyond ASCII", "spaces beyond ASCII"

# By `tokenizer.ggml.pre`. Of the names for one split, the oldest is here, so that the most builds take it.
SPLITS = {
    "qwen2": Split((rf"{_WORDS}{_SIGNS}[\r\n]*{_SPACES}",)),
    "llama-bpe": Split((_LLAMA3 + _SPACES,), skips_merges=True),
    "smaug-bpe": Split((_LLAMA3 + _SPACES,)),
    "gpt-2": Split((_GPT2,)),
    "smollm": Split((r"\p{N}", _GPT2)),
    "tekken": Split((rf"{'|'.join(_CASED)}|\p{{N}}{_SIGNS}[\r\n/]*{_SPACES}",), True, _CASES),
    "gpt-4o": Split((_GPT4O,), inexact=_CASES),
    "qwen35": Split((rf"{_SHORT}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{_SPACES}",)),
    "deepseek-v3": Split((r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK3), inexact="tildes"),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, r"\p{N}"), inexact=_WIDE_SPACES),
    "deepseek-llm": Split(
        (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", _DEEPSEEK_SIGNS, r"\s+$", _HAN_AND_HANGUL, r"\p{N}+"),
        inexact=_WIDE_SPACES,
    ),
    "seed-coder": Split((rf"{_WORDS}| ?[^\s\p{{L}}\p{{N}}]+{_SPACES}",)),
    "exaone-moe": Split((rf"{_MARKED_WORDS}|\p{{N}}{_SIGNS}[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+",)),
    "jais-2": Split((rf"{_LLAMA3}|\s*[\r\n]+{_HALVED_SPACES}",)),
    "poro-chat": Split((_BLOOM,)),
    "viking": Split((_BLOOM, r"\p{N}")),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "chameleon": Split((r"[\t\n]|    |  ", r"\p{N}", r"[\p{P}!-/:-@\[-`{-~]", _GPT2)),
    "superbpe": Split((r"\p{N}+", r"(?=(\d{3})+(?!\d))"), inexact="digits beyond ASCII"),
}

# One of each class of characters that a pattern can name, and of each large script.
_RARE = (
    "\u00e9\u00c9\u01c5\u02b0\u0301\u0436\u0416\u0627\u0915\u093e\u0967\u0e01\u0e40\u3042\u30a2\u4e2d\ud55c"
    "\u00b2\u2163\u00a0\u3000\u200d\u2019\u201c\u2014\u2026\u3002\uff0c\u20ac\u00a9\u00d7\U0001f642"
)
_RUNS = ("'s", "'T", "'re", "'VE", "'m", "'Ll", "'d", "'x", "\r\n", "\n\n", "  ", "12", "3456", "word", "Camel", "UP")


def split_name(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for the way in which a byte-level BPE tokenizer splits text, if it has one."""
    if (own := tokenizer.pre_tokenizer) is None:
        return None
    text = probe(json.dumps(json.loads(own.__getstate__()), ensure_ascii=False))
    if "".join(_words(own, text)) != "".join(_words(Split(()).pre_tokenizer(), text)):
        return None
    nearest = sorted(SPLITS, key=lambda name: SPLITS[name].skips_merges != tokenizer.model.ignore_merges)
    cuts, in_numbers = _cuts(own, text), {at for at in range(1, len(text)) if text[at - 1 : at + 1].isnumeric()}
    # Where no merge joins two digits, it does not matter how their runs are cut.
    joins_digits = cache(lambda: any(re.search("[0-9]{2}", each) for each in tokenizer.get_vocab(False)))
    differences = ((name, _cuts(SPLITS[name].pre_tokenizer(), text) ^ cuts) for name in nearest)
    name = next((name for name, at in differences if not at or (at <= in_numbers and not joins_digits())), None)
    if name and SPLITS[name].skips_merges != tokenizer.model.ignore_merges and _has_unmerged_words(tokenizer):
        return None
    return name


def probe(named: str = "") -> str:
    """A text that sets every kind of character beside every other, with the characters that are `named`."""
    rare = sorted({*_RARE, *(each for each in named if not each.isascii())})
    common = [*"aZ7 \t\n\r'./$", *_RUNS]
    chance, pool = random.Random(0), [*common * 4, *" " * 16, *rare]
    pairs = (f"{one}{other}" for one, other in itertools.product([*"aZ7 \n."], [*string.punctuation, *rare]))
    runs = (f"a{each * length}" for each in " 1\n" for length in (*range(1, 14), 70, 600))
    return "".join([*runs, *(f"{pair}{pair[::-1]}" for pair in pairs), *chance.choices(pool, k=4000)])


def _words(splitter: pre_tokenizers.PreTokenizer, text: str) -> list[str]:
    return [word for word, _ in splitter.pre_tokenize_str(text)]


def _cuts(splitter: pre_tokenizers.PreTokenizer, text: str) -> set[int]:
    return {start for _, (start, _) in splitter.pre_tokenize_str(text)}


def _has_unmerged_words(tokenizer: Tokenizer) -> bool:
    """Whether the vocabulary has a word that its merges do not reach. Without one, skipping them changes nothing."""
    merging = Tokenizer.from_str(tokenizer.to_str()).model
    merging.ignore_merges = False
    added = {each.content for each in tokenizer.get_added_tokens_decoder().values()}
    unreached = (each for each in tokenizer.get_vocab().keys() - added if len(merging.tokenize(each)) > 1)
    return any(_words(tokenizer.pre_tokenizer, decoders.ByteLevel().decode([each])) == [each] for each in unreached)
