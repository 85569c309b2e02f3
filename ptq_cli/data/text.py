"""From documents to samples of tokens. A long document is split, and a short one is used as it is."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ptq_cli.base.errors import InputError
from ptq_cli.base.user_code import blaming
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample
from ptq_cli.data.tables import Document

# Past this many characters, documents are drawn before they are tokenized.
_MOST_CHARACTERS = 8_000_000
_PIECE_CHARACTERS = 50_000
_NO_CLASS = -1


@dataclass(frozen=True)
class _Window:
    tokens: list[int]
    is_chat: bool
    label: object


def documents_of(text: str, request: Request, reader: Reader) -> list[Document]:
    """A text file's documents: running text, except that a model such as a classifier is scored on its lines."""
    if request.seed is None and not reader.is_language_model:
        return [Document(line) for line in text.split("\n") if line.strip()]
    step = len(text) if len(text) <= _MOST_CHARACTERS else _PIECE_CHARACTERS
    return [Document(text[start : start + step]) for start in range(0, len(text), step)]


def text_dataset(
    named: Dataset, documents: list[Document], is_plain: bool, request: Request, reader: Reader
) -> Dataset:
    """`named` with samples drawn from the tokenized `documents`. `is_plain` says that they came from a text file."""
    seq_len, notes = reader.seq_len(request.seq_len), []
    size = sum(len(str(document.content)) for document in documents)
    if size > (budget := max(_MOST_CHARACTERS, 16 * request.samples * seq_len)):
        kept = request.draw(documents, max(request.samples, len(documents) * budget // size))
        notes.append(f"{len(kept) / len(documents):.1%} of {named.name} was drawn; dropped tokens are counted in that.")
        documents = kept
    # Scoring a language model on plain text follows the usual protocol: whole windows, and no special tokens.
    is_protocol = is_plain and request.seed is None and reader.is_causal
    before, after = ([], []) if is_protocol else _special_tokens(reader.tokenizer)
    room = seq_len - len(before) - len(after)
    if room < 1:
        raise InputError(f"A sequence length of {seq_len} leaves no room beside the special tokens. Raise --seq-len.")
    windows: list[_Window] = []
    total = 0
    for document, tokens in zip(documents, _tokenize(documents, reader.tokenizer), strict=True):
        total += len(tokens)
        # A label belongs to the whole document, so a classifier reads only its start.
        end = min(len(tokens), room) if document.label is not None and not reader.is_language_model else len(tokens)
        is_chat = not isinstance(document.content, str)
        windows += [_Window(tokens[start : start + room], is_chat, document.label) for start in range(0, end, room)]
    if is_plain and (reader.is_language_model or request.seed is not None):
        windows = [window for window in windows if len(window.tokens) == room] or windows
    drawn = request.draw(windows)
    samples = [_sample(w, *(([], []) if w.is_chat else (before, after)), reader) for w in drawn]
    unknown = [window.label for window in drawn if window.label is not None and reader.class_of(window.label) is None]
    if unknown and request.seed is None and not reader.is_language_model:
        notes.append(f"Accuracy leaves out {len(unknown)} samples whose label, such as {unknown[0]!r}, is no class.")
    dropped = total - sum(len(window.tokens) for window in drawn)
    notes = named.notes + notes
    return replace(named, samples=samples, seq_len=seq_len, tokens_dropped=dropped, notes=notes, is_text=True)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after any text."""
    bare, wrapped = (tokenizer("a", add_special_tokens=flag).input_ids for flag in (False, True))
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
    return wrapped[:start], wrapped[start + len(bare) :]


def _tokenize(documents: list[Document], tokenizer: Any) -> list[list[int]]:
    if not tokenizer.chat_template and not all(isinstance(document.content, str) for document in documents):
        raise InputError("The data holds chat messages, and the model has no chat template. Give plain text.")
    render = partial(tokenizer.apply_chat_template, tokenize=False)
    with blaming("The chat template"):
        texts = [each.content if isinstance(each.content, str) else render(each.content) for each in documents]
    tokens: list[list[int]] = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    return tokens


def _sample(window: _Window, before: list[int], after: list[int], reader: Reader) -> Sample:
    tokens = window.tokens
    if not (reader.is_encoder_decoder and reader.is_language_model):
        index = reader.class_of(window.label)
        label = None if reader.is_language_model else torch.tensor(_NO_CLASS if index is None else index)
        inputs = {"input_ids": torch.tensor(before + tokens + after)}
        needs_decoder = reader.is_encoder_decoder and reader.model is getattr(reader.model, "base_model", None)
        return Sample(inputs | ({"decoder_input_ids": inputs["input_ids"]} if needs_decoder else {}), label)
    # The encoder reads the first half, and the decoder continues with the second.
    middle = (len(tokens) + 1) // 2
    targets = tokens[middle:] or tokens
    start = getattr(reader.config, "decoder_start_token_id", None) or reader.config.pad_token_id or 0
    inputs = {
        "input_ids": torch.tensor(before + tokens[:middle] + after),
        "decoder_input_ids": torch.tensor([start, *targets[:-1]]),
    }
    return Sample(inputs, torch.tensor(targets))
