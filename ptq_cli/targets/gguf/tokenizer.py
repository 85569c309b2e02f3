"""A tokenizer as GGUF states one. llama.cpp has its splitting rules built in, so the file can only name one of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from gguf import Keys, TokenType

from ptq_cli.base.errors import InputError, listing
from ptq_cli.targets.gguf.settings import Settings
from ptq_cli.targets.gguf.splits import SPLITS, split_name
from ptq_cli.targets.gguf.tokenizer_files import adds_prefix_space, load_tokenizer, optional_json, refusal

Spec = dict[str, Any]

_SPACE = "\u2581"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_NEVER_MERGED = -1e9

_PIECE_STEPS = {"a space first", "spaces marked", "at spaces"}
# llama.cpp prints no control token, and its parser of Gemma 4's replies has to see these.
_PARSED = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
_NOT_STRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}


class GgufTokenizer:
    """A folder's tokenizer in GGUF's terms. It refuses one that llama.cpp would not match."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings, self._size = folder, settings, settings["vocab_size"]
        self.notes: list[str] = []
        self._loaded = load_tokenizer(folder)
        spec = json.loads(self._loaded.backend.to_str())
        self._splitter = self._pre_tokenizer_of(spec)
        self._has_prefix = adds_prefix_space(folder, "a space first" in _steps(spec))
        self._is_gemma4 = str(settings["model_type"]).startswith("gemma4") and not (self._splitter or self._has_prefix)
        self._merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in spec["model"]["merges"]]
        self._tokens, self._types = self._vocabulary(spec)
        self._ids, self._adds = self._special_ids()
        added = {each["content"]: each for each in spec["added_tokens"]}
        stripped = {text for text, each in added.items() if each["rstrip"]}
        self.strips_like_phi3 = "</s>" in stripped and stripped ^ added.keys() == _NOT_STRIPPED_IN_PHI3
        """Whether its added tokens take the spaces after them, as llama.cpp's do in a model of that name."""
        quirks = ["lstrip", *["rstrip"] * (not self.strips_like_phi3)]
        quirks += ["normalized"] * ("a space first" in _described(spec["normalizer"]))
        if spaced := [text for text, each in added.items() if any(each[quirk] for quirk in quirks)]:
            self.notes.append(f"llama.cpp does not treat the spaces around {listing(spaced)} as the tokenizer does.")

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self._splitter else "gemma4" if self._is_gemma4 else "llama")
        writer.add_tokenizer_pre(self._splitter or ("gemma4" if self._is_gemma4 else "default"))
        writer.add_token_list(self._tokens)
        writer.add_token_types([int(kind) for kind in self._types])
        if self._splitter or self._is_gemma4:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        if not self._splitter:
            # llama.cpp merges the pair whose result scores highest, so a token's earliest merge gives its score.
            scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([scores.get(token, _NEVER_MERGED) for token in self._tokens])
            writer.add_add_space_prefix(self._has_prefix)
        for key, index in self._ids.items():
            writer.add_uint32(key, index)
        writer.add_add_bos_token(self._adds[0])
        writer.add_add_eos_token(self._adds[1])
        named = self._loaded.templates
        others = {re.sub(r"[^0-9A-Za-z]", "_", name): text for name, text in named.items() if name != "default"}
        # Not by add_chat_template, which lists the names in an order that changes from run to run.
        writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE, named.get("default", ""))
        writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, sorted(others))
        for name in sorted(others):
            writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), others[name])

    def _pre_tokenizer_of(self, spec: Spec) -> str | None:
        """llama.cpp's name for a byte-level pre-tokenizer, or None for SentencePiece."""
        model, steps = spec["model"], _steps(spec)
        if (kind := model.get("type", "BPE")) != "BPE":
            raise refusal(self._folder, f"is of type {kind}")
        if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            raise refusal(self._folder, "marks the ends of words")
        if not any(_described(spec["normalizer"])) and (name := split_name(self._loaded.backend)):
            if inexact := SPLITS[name].inexact:
                self.notes.append(f"llama.cpp's split {name} can give other tokens than the tokenizer at {inexact}.")
            return name
        if "spaces marked" not in steps or steps[0] == "at spaces" or not _PIECE_STEPS.issuperset(steps):
            raise refusal(
                self._folder, f"splits text in a way that llama.cpp cannot follow ({'; '.join(steps) or 'none'})"
            )
        # Gemma has a tab in place of that byte's token, and llama.cpp takes either.
        lacking = (text for byte, text in enumerate(_BYTES) if byte > 127 or chr(byte) not in model["vocab"])
        if not model.get("byte_fallback") or not all(text in model["vocab"] for text in lacking):
            raise refusal(self._folder, "has no byte fallback")
        return None

    def _vocabulary(self, spec: Spec) -> tuple[list[str], list[TokenType]]:
        """The text and the type of each token id, padded to the rows of the embeddings."""
        size, byte_tokens = self._size, set() if self._splitter else set(_BYTES)
        entries = {index: (text, TokenType.NORMAL) for text, index in spec["model"]["vocab"].items()}
        # llama.cpp aborts if two ids have one text.
        taken = {*spec["model"]["vocab"], *(added["content"] for added in spec["added_tokens"])}
        for added in spec["added_tokens"]:
            text, kind = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
            kind = TokenType.USER_DEFINED if _PARSED.fullmatch(text) else kind
            if not self._splitter and kind == TokenType.USER_DEFINED and _SPACE in text:
                # llama.cpp looks for such a token before it marks spaces. If another token has those spaces, that one
                # is found first, as in transformers, and this one stays a plain piece.
                spaced = text.replace(_SPACE, " ")
                text, kind = (text, TokenType.NORMAL) if spaced in taken else (spaced, kind)
                taken.add(text)
            entries[added["id"]] = text, kind
        entries |= {index: (text, TokenType.BYTE) for index, (text, _) in entries.items() if text in byte_tokens}
        if not self._splitter and (unknown := self._loaded.id_of("unk_token")) in entries:
            entries[unknown] = entries[unknown][0], TokenType.UNKNOWN
        self._check_beyond({index: text for index, (text, _) in entries.items() if index >= size}, spec)
        for index in set(range(size)) - entries.keys():
            filler = f"[PAD{index}]"
            while filler in taken:
                filler += "_"
            entries[index] = filler, TokenType.UNUSED
        return [entries[index][0] for index in range(size)], [entries[index][1] for index in range(size)]

    def _check_beyond(self, beyond: dict[int, str], spec: Spec) -> None:
        """Tokens with no row of embeddings cannot be in the file. Only added ones that nothing uses may be left out."""
        loaded, added = self._loaded, {each["id"] for each in spec["added_tokens"]}
        templates, around_texts = "\n".join(loaded.templates.values()), loaded.backend.encode("").ids
        named = {text for name, text in loaded.special_tokens.items() if re.search(rf"\b{name}\b", templates)}
        uses = {
            "in its vocabulary": [text for index, text in beyond.items() if index not in added],
            "in its chat template": [text for text in beyond.values() if text in named or text in templates],
            "around every text": [text for index, text in beyond.items() if index in around_texts],
        }
        where = f"beyond the model's {self._size} embeddings"
        for use, texts in uses.items():
            if texts:
                raise InputError(
                    f"The tokenizer in {self._folder} has tokens {use} that lie {where}: {listing(texts)}. "
                    "Quantize the model with its own tokenizer, or resize its embeddings first."
                )
        if beyond:
            self.notes.append(f"The file leaves out added tokens that lie {where}: {listing(beyond.values())}.")

    def _special_ids(self) -> tuple[dict[str, int], tuple[bool, bool]]:
        """The special tokens' ids by their GGUF keys, and whether each text gets a BOS and an EOS token."""
        loaded, config = self._loaded, self._settings.stated
        encoded = loaded.backend.encode("a")
        marks = "".join(map(str, encoded.special_tokens_mask))
        if not re.fullmatch("1?0*1?", marks):
            raise refusal(self._folder, "puts several tokens before or after each text")
        adds = marks.startswith("1"), marks.endswith("01")
        stops = optional_json(self._folder / "generation_config.json").get("eos_token_id")
        ends = self._valid(encoded.ids[-1:] * adds[1], loaded.id_of("eos_token"), config.get("eos_token_id"), stops)
        ends = ends or self._valid(self._settings["eos_token_id"])
        if not ends:
            raise InputError(f"The model in {self._folder} names no eos token, so llama.cpp would stop at a wrong one.")
        starts = self._valid(encoded.ids[:1] * adds[0], loaded.id_of("bos_token"), config.get("bos_token_id"), ends)
        keys = Keys.Tokenizer
        ids = dict(zip((keys.EOS_ID, keys.EOT_ID), ends, strict=False))  # `with_usage` places the rest
        firsts = {keys.BOS_ID: starts, keys.UNK_ID: loaded.id_of("unk_token"), keys.PAD_ID: loaded.id_of("pad_token")}
        return ids | {key: valid[0] for key, given in firsts.items() if (valid := self._valid(given))}, adds

    def _valid(self, *given: object) -> list[int]:
        flat = [index for each in given for index in (each if isinstance(each, list) else [each])]
        return list(dict.fromkeys(i for i in flat if isinstance(i, int) and 0 <= i < self._size))


def _steps(spec: Spec) -> tuple[str, ...]:
    return tuple(step for stage in ("normalizer", "pre_tokenizer") for step in _described(spec.get(stage)))


def _described(step: Spec | None) -> Iterator[str]:
    """What a step of the tokenizers library does, in the words of `_PIECE_STEPS`, or else its type."""
    match step:
        case None | {"type": "NFC"}:  # llama.cpp does not compose accents, and nearly all text comes composed
            pass
        case {"normalizers": list(parts)} | {"pretokenizers": list(parts)}:
            for part in parts:
                yield from _described(part)
        case {"type": "Split", "pattern": {"String": " "}}:
            yield "at spaces"  # which does nothing once they are marked
        case {"type": "Prepend", "prepend": "\u2581"}:
            yield "a space first"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
            yield "spaces marked"
        case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
            yield from [] if step.get("prepend_scheme") == "never" else ["a space first"]
            yield "spaces marked"
        case _:
            yield str(step.get("type"))
