"""From documents to samples of tokens. A long document is split, and a short one is used as it is."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptq_cli.base.errors import InputError
from ptq_cli.data.chats import UnusableRowError, text_of
from ptq_cli.data.documents import Document, RowCount, read_documents
from ptq_cli.data.files import read_text
from ptq_cli.data.pictures import picture_sample
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample, Truth
from ptq_cli.data.selection import Piece, cut, piece_size, pieces_of, select
from ptq_cli.data.templates import rendered

TEXT_SUFFIXES = (".txt", ".md", "")

# A tokenizer takes some 200 bytes for each character that it is given at once.
_CHARACTERS_AT_ONCE = 100_000


@dataclass(frozen=True, slots=True)
class _Window:
    tokens: np.ndarray
    is_chat: bool
    label: object
    completion: slice | None = None


@dataclass(frozen=True, slots=True)
class _Illustrated:
    """A chat with pictures. It is not split, and its tokens are known only once the processor has seen them."""

    text: str
    document: Document


def text_dataset(named: Dataset, files: Iterable[Path], suffix: str, request: Request, reader: Reader) -> Dataset:
    """`named` with samples drawn from the `files`, which are plain text or tables, as their `suffix` says."""
    seq_len, count, tokenizer = reader.seq_len(request.seq_len), RowCount(named.name), reader.tokenizer
    is_plain, size, notes = suffix in TEXT_SUFFIXES, piece_size(seq_len), list(named.notes)
    # A text file is running text, except that a model such as a classifier is scored on its lines.
    is_running = is_plain and (reader.is_language_model or request.seed is not None)
    if is_running:
        texts = cut((text for path in files for text in read_text(path)), size)
        pieces: Iterable[Piece] = (Piece(number, Document(text), number > 0) for number, text in enumerate(texts))
    elif is_plain:
        lines = (line for path in files for line in read_text(path, by_line=True))
        pieces = pieces_of((Document(line.rstrip("\n")) for line in lines if not line.isspace()), size)
    else:
        pieces = pieces_of(read_documents(files, request.column, count, reader.sees), size)
    kept, share = select(pieces, request, seq_len, is_endless=named.is_from_hub)
    if share < 1:
        whole = f"the start of {named.name}" if named.is_from_hub else named.name
        notes.append(f"{share:.1%} of {whole} was drawn; dropped tokens are counted in that.")
    # Scoring a language model on plain text follows the usual protocol: whole windows, and no special tokens.
    is_protocol = is_plain and request.seed is None and reader.is_causal
    before, after = ([], []) if is_protocol else _special_tokens(tokenizer)
    room = seq_len - len(before) - len(after)
    if room < 1:
        raise InputError(f"A sequence length of {seq_len} leaves no room beside the special tokens. Raise --seq-len.")
    windows: list[_Window] = []
    total, chats = 0, ((_rendered(x.document, reader, count), x.document) for x in kept if x.document.pictures)
    illustrated = [_Illustrated(text, document) for text, document in chats if text]
    for document, tokens in _tokenized(
        _as_texts([x for x in kept if not x.document.pictures], reader, count), tokenizer
    ):
        total += len(tokens)
        # A label belongs to the whole document, so a classifier reads only its start.
        end = min(len(tokens), room) if document.label is not None and not reader.is_language_model else len(tokens)
        is_chat = not (isinstance(document.content, str) or (document.is_exchange and not reader.chat_template))
        # Unlike a tokenizer, a processor adds its special tokens to a chat that does not start with one.
        is_chat = is_chat and (not reader.processor_template or tokens[:1].tolist() == [tokenizer.bos_token_id])
        is_task = document.is_exchange and reader.is_causal and len(tokens) <= room
        completion = _completion(document, tokens.tolist(), reader) if is_task and request.seed is None else None
        windows += [_Window(tokens[at : at + room], is_chat, document.label, completion) for at in range(0, end, room)]
    if count.skipped and not (windows or illustrated):
        raise count.none_usable()
    if is_running:
        windows = [window for window in windows if len(window.tokens) == room] or windows

    def sample(each: _Window | _Illustrated) -> Sample:
        if isinstance(each, _Window):
            return _sample(each, before, after, reader)
        return picture_sample(each.text, each.document.pictures, seq_len, reader)

    lengths = [len(each.tokens) + seq_len - room for each in windows]
    lengths += [sample(each).tokens for each in illustrated[:1]] * len(illustrated)
    everything: list[_Window | _Illustrated] = [*illustrated, *windows]
    chosen, spare = request.draw_apart(everything, lengths)
    for some, others in ((chosen, spare), (spare, chosen)):  # however few the rows with pictures are
        if some and illustrated and not any(isinstance(each, _Illustrated) for each in some):
            some[0] = next((each for each in illustrated if all(each is not other for other in others)), some[0])
    samples, held_back = (list(map(sample, some)) for some in (chosen, spare))
    drawn = [each for each in chosen if isinstance(each, _Window)]
    notes += reader.notes_on_labels(each.label for each in drawn) if request.seed is None else []
    notes += count.sentences()
    dropped = total - sum(len(window.tokens) for window in drawn)
    named = replace(named, rows=count.read, rows_skipped=count.skipped, notes=notes, is_text=True)
    return replace(named, samples=samples, held_back=held_back, seq_len=seq_len, tokens_dropped=dropped)


def _as_texts(pieces: list[Piece], reader: Reader, count: RowCount) -> Iterator[tuple[Document | None, str]]:
    """Yields short texts, each with its document, or with None if it goes on from the one before."""
    last = None
    for piece in pieces:
        if (text := _rendered(piece.document, reader, count)) is not None:
            for index, part in enumerate(cut([text])):
                yield None if index or (piece.continues and last == piece.number - 1) else piece.document, part
        last = piece.number


def _rendered(document: Document, reader: Reader, count: RowCount) -> str | None:
    if isinstance(content := document.content, str):
        return content
    if not reader.chat_template:
        if document.is_exchange:
            return "\n".join(text_of(message.get("content", "")) for message in content)
        raise InputError(
            f"Row {document.row} holds chat messages, and the model has no chat template. Give plain text."
        )
    try:
        chat = rendered(content, document.options or {}, reader)
    except UnusableRowError as reason:
        count.skip(document.row, str(reason))
        return None
    for kind in chat.left_out:
        count.use_partly(document.row, f"The chat template has no place for {kind}, so it leaves out those")
    return chat.text


def _tokenized(texts: Iterable[tuple[Document | None, str]], tokenizer: Any) -> Iterator[tuple[Document, np.ndarray]]:
    """Yields each document with the tokens that its texts would give if they were joined."""
    # After a word, as in the whole, so that no tokenizer takes it for the start of a text.
    lead = len(tokenizer("a", add_special_tokens=False).input_ids)
    documents: list[tuple[Document, list[np.ndarray]]] = []
    for batch in _batched(texts):
        is_led = [document is None and text.startswith(" ") for document, text in batch]
        inputs = ["a" * led + text for led, (_, text) in zip(is_led, batch, strict=True)]
        found = tokenizer(inputs, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids
        for (document, _), led, tokens in zip(batch, is_led, found, strict=True):
            documents += [] if document is None else [(document, [])]
            documents[-1][1].append(np.array(tokens[lead * led :], np.int64))
    return ((document, np.concatenate(parts)) for document, parts in documents)


def _batched(texts: Iterable[tuple[Document | None, str]]) -> Iterator[list[tuple[Document | None, str]]]:
    batch, size = [], 0
    for each in texts:
        batch.append(each)
        if (size := size + len(each[1])) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield from [batch] if batch else []


def _completion(document: Document, tokens: list[int], reader: Reader) -> slice | None:
    """Where the reply lies in an exchange's `tokens`, counted from their end, with the token that ends it."""
    assert isinstance(document.content, list)
    *prompt, tokenizer = *document.content[:-1], reader.tokenizer
    text = "\n".join(text_of(each["content"]) for each in prompt) + "\n"
    if reader.chat_template:
        text = rendered(prompt, (document.options or {}) | {"add_generation_prompt": True}, reader).text
    asked = tokenizer(text, add_special_tokens=False).input_ids
    start = next((at for at, pair in enumerate(zip(asked, tokens, strict=False)) if len(set(pair)) > 1), len(asked))
    stop = next((at + 1 for at in range(start, len(tokens)) if tokens[at] == tokenizer.eos_token_id), len(tokens))
    return slice(start - len(tokens), stop - len(tokens) or None) if 0 < start < stop else None


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after any text."""
    bare, wrapped = (tokenizer("a", add_special_tokens=flag).input_ids for flag in (False, True))
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
    return wrapped[:start], wrapped[start + len(bare) :]


def _sample(window: _Window, before: list[int], after: list[int], reader: Reader) -> Sample:
    tokens = window.tokens.tolist()
    # A chat template adds its own special tokens, and so did whoever rendered a text with one.
    before = [] if window.is_chat or tokens[: len(before)] == before else before
    after = [] if window.is_chat or (not before and tokens[len(tokens) - len(after) :] == after) else after
    if not (reader.is_encoder_decoder and reader.is_language_model):
        label = None if reader.is_language_model else reader.label_of(window.label)
        inputs = {"input_ids": torch.tensor(before + tokens + after)}
        truth = Truth(completion=window.completion) if window.completion and not after else None
        needs_decoder = reader.is_encoder_decoder and reader.model is getattr(reader.model, "base_model", None)
        return Sample(
            inputs | ({"decoder_input_ids": inputs["input_ids"]} if needs_decoder else {}), label, truth=truth
        )
    # The encoder reads the first half, and the decoder continues with the second.
    middle = (len(tokens) + 1) // 2
    targets = tokens[middle:] or tokens
    inputs = {
        "input_ids": torch.tensor(before + tokens[:middle] + after),
        "decoder_input_ids": torch.tensor([reader.decoder_start, *targets[:-1]]),
    }
    return Sample(inputs, torch.tensor(targets))
