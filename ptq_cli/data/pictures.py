"""Pictures in chats: where a row keeps them, and the sample that the model's processor makes of both."""

import base64
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq_cli.base.errors import InputError
from ptq_cli.base.user_code import blaming
from ptq_cli.data.chats import Message, UnusableRowError, is_parts, is_picture, unquoted
from ptq_cli.data.images import read_image
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Pictures, Request, Sample
from ptq_cli.data.templates import rendered

COLUMNS = ("image", "images")
PLACE: Message = {"type": "image"}
ASK_FOR_A_CAPTION: Message = {"role": "user", "content": [PLACE, {"type": "text", "text": "Describe this picture."}]}

_PLACEHOLDER = re.compile(r"\n?<image>\n?")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")


@dataclass(frozen=True, slots=True)
class Picture:
    source: Path | bytes
    name: str
    """How a message names it."""

    def content(self) -> bytes:
        """Its file's bytes. Raises InputError unless they are an image."""
        try:
            content = self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}.") from None
        read_image(io.BytesIO(content), self.name)
        return content


def with_pictures(
    messages: list[Message], column: object, table: Path, row: int
) -> tuple[list[Message], tuple[Picture, ...]]:
    """The chat with a bare part in each picture's place, and the pictures in that order.

    Those in the row's `column` fill the parts that name none, and LLaVA's placeholders. The rest open the chat.
    """
    listed = unquoted(column)
    unplaced = list(listed) if isinstance(listed, list) else [listed] * (listed is not None)
    sources: list[object] = []

    def placed(message: Message) -> Message:
        parts = list(_parts(message.get("content"), has_placeholders=bool(unplaced)))
        for part in filter(is_picture, parts):
            if (source := _source_in(part)) is None and not unplaced:
                raise UnusableRowError("has more places for pictures than pictures")
            sources.append(unplaced.pop(0) if source is None else source)
        if not any(map(is_picture, parts)):
            return message
        return message | {"content": [PLACE if is_picture(part) else part for part in parts]}

    messages = list(map(placed, messages))
    if unplaced:
        first = next((index for index, each in enumerate(messages) if each["role"] == "user"), 0)
        before = sum(part is PLACE for each in messages[:first] for part in _parts(each.get("content")))
        sources[before:before] = unplaced
        parts = [*[PLACE] * len(unplaced), *_parts(messages[first].get("content"))]
        messages[first] = messages[first] | {"content": parts}
    return messages, tuple(_picture(each, table, row) for each in sources)


def _parts(content: Any, has_placeholders: bool = False) -> Iterator[Any]:
    for part in content if is_parts(content) else [content] * isinstance(content, str):
        if not isinstance(text := part if isinstance(part, str) else part.get("text"), str) or is_picture(part):
            yield part
            continue
        for index, piece in enumerate(_PLACEHOLDER.split(text) if has_placeholders else [text]):
            yield from [PLACE] * bool(index) + [{"type": "text", "text": piece}] * bool(piece)


def _source_in(value: Any) -> Any:
    """What a part, or a cell of an image column, holds: a path, a URL or a file's bytes."""
    if not isinstance(value, dict):
        return value
    key = next((key for key in _SOURCE_KEYS if value.get(key)), None)
    return key and (f"data:,{value[key]}" if key == "base64" and value[key][:5] != "data:" else _source_in(value[key]))


def _picture(value: object, table: Path, row: int) -> Picture:
    source, place = _source_in(value), f"row {row} of {table.name}"
    if isinstance(source, str) and source.startswith("data:"):
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise InputError(f"The picture in {place} is not valid base64. Remove or replace it.") from None
    if isinstance(source, bytes):
        return Picture(source, f"the picture in {place}")
    if not isinstance(source, str):
        raise UnusableRowError("has a picture that is neither a path nor a file's bytes")
    if re.match(r"(?!file:)\w\w+://", source, re.I):
        raise UnusableRowError("gives its picture by a URL, which ptq does not fetch")
    path = table.parent / source.removeprefix("file://")
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        raise InputError(f"The picture {source!r} in {place} is missing. Its path counts from {table.parent}.")
    return Picture(path, f"{source} in {place}")


def picture_sample(text: str, pictures: tuple[Picture, ...], seq_len: int, reader: Reader) -> Sample:
    """`text` is the chat under its template. At most `seq_len` tokens follow its last picture."""
    start = reader.tokenizer.bos_token
    encode = partial(_encoded, reader.processor, text, not (start and text.startswith(start)))
    files = tuple(each.content() for each in pictures)
    with blaming(f"Processing {pictures[0].name}"):
        encoded = encode(files)
    tokens, ids = encoded["input_ids"], reader.picture_tokens
    if not len(places := torch.isin(tokens[0], torch.tensor(ids)).nonzero()):
        raise InputError(f"The model's chat template and processor give {pictures[0].name} no tokens. Use text.")
    by_token = [key for key, each in encoded.items() if each.shape == tokens.shape and not each.is_floating_point()]
    inputs = {key: encoded[key][0, : int(places[-1]) + 1 + seq_len] for key in by_token if key != "attention_mask"}
    return Sample(inputs, pictures=Pictures(files, encode, tuple(by_token), ids))


def _encoded(processor: Any, text: str, adds_special: bool, files: tuple[bytes, ...]) -> dict[str, Tensor]:
    images = [read_image(io.BytesIO(each), "A picture")[0] for each in files]
    encoded = processor(text=[text], images=[images], add_special_tokens=adds_special, return_tensors="pt")
    return {key: each for key, each in encoded.items() if isinstance(each, Tensor)}


def uncaptioned_dataset(named: Dataset, paths: list[Path], request: Request, reader: Reader) -> Dataset:
    """`named` with a question on each of some of the pictures at `paths`, which the model has yet to answer."""
    try:
        text = rendered([ASK_FOR_A_CAPTION], {"add_generation_prompt": True}, reader).text
    except UnusableRowError as reason:
        raise InputError(f"A question on a picture {reason}. Give chat rows, or text.") from None
    seq_len = reader.seq_len(request.seq_len)

    def sample(path: Path) -> Sample:
        asked = picture_sample(text, (Picture(path, str(path)),), seq_len, reader)
        assert asked.pictures is not None
        return replace(asked, pictures=replace(asked.pictures, lacks_caption=True))

    drawn, spare = request.draw_apart(paths, (sample(each).tokens for each in paths[:1]))
    return replace(named, samples=list(map(sample, drawn)), held_back=list(map(sample, spare)), is_text=True)
