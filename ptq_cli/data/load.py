"""From what a user names as data to samples."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.files import reading, sha256
from ptq_cli.checkpoint.hub import is_dataset_id
from ptq_cli.data.duplicates import without_duplicates
from ptq_cli.data.files import files_in, format_of, named_by_files, with_suffixes
from ptq_cli.data.hub import find_split
from ptq_cli.data.images import IMAGE_SUFFIXES, image_dataset
from ptq_cli.data.pairs import pair_dataset, paired_columns
from ptq_cli.data.pictures import uncaptioned_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request
from ptq_cli.data.splits import choose_split, shards_among, splits_by_name
from ptq_cli.data.tables import TABLE_SUFFIXES
from ptq_cli.data.tagged import has_tagged_words, tagged_dataset
from ptq_cli.data.tensors import TENSOR_SUFFIXES, tensor_dataset
from ptq_cli.data.text import TEXT_SUFFIXES, text_dataset

_SCORED, _ALL = 128, 1 << 30


def scoring_dataset(data: str, samples: int | None, seq_len: int | None, column: str | None, reader: Reader) -> Dataset:
    """Evenly spaced `samples`. By default those are all rows of labelled data, and 128 of any other."""
    dataset = load_dataset(Request(data, samples or _SCORED, seq_len, None, column), reader)
    if samples is None and any(each.is_labelled for each in dataset.samples):
        if len(dataset.samples) >= _SCORED:
            dataset = load_dataset(Request(data, _ALL, seq_len, None, column), reader)
        return replace(dataset, notes=[each for each in dataset.notes if not each.endswith(" samples asked for.")])
    return dataset


def load_dataset(request: Request, reader: Reader) -> Dataset:
    with reading(request.data):
        dataset = _load(request, reader)
    if request.seed is None and reader.is_causal:
        # One token alone leaves nothing to predict.
        dataset = replace(dataset, samples=[sample for sample in dataset.samples if sample.tokens != 1])
    if not dataset.samples:
        raise InputError(f"{dataset.name} holds too few tokens to use.")
    limit = getattr(reader.text_config, "vocab_size", None)
    for tokens in (sample.inputs["input_ids"] for sample in dataset.samples if "input_ids" in sample.inputs):
        if limit and tokens.numel() and not 0 <= tokens.min() <= tokens.max() < limit:
            raise InputError(f"{request.data} gives token ids outside the model's vocabulary of {limit}.")
    wanted = request.count_for(each.tokens for each in dataset.samples)
    # A count that follows from tokens is only as exact as the samples' mean length.
    if len(dataset.samples) * (2 if request.tokens else 1) < wanted:
        note = f"{dataset.name} gave {len(dataset.samples)} of the {wanted} samples asked for."
        dataset = replace(dataset, notes=[*dataset.notes, note])
    return without_duplicates(dataset)


def _load(request: Request, reader: Reader) -> Dataset:
    path = Path(request.data).expanduser()
    if request.data and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return _of_folder(path, request, reader)
    if os.path.isfile(path):  # noqa: PTH113
        return _of_files(Dataset(path.name, [], sha256(path)), path, [path], request, reader)
    if is_dataset_id(request.data):
        return _of_files(*find_split(request), request, reader)
    raise InputError(f"{request.data!r} is not a file, a folder or a Hugging Face dataset id.")


def _of_folder(folder: Path, request: Request, reader: Reader) -> Dataset:
    paths = files_in(folder)
    shards = shards_among(path.relative_to(folder).as_posix() for path in paths)
    if reader.reads_audio:
        from ptq_cli.data.audio import AUDIO_SUFFIXES, audio_dataset  # it loads a system library

        if not (used := with_suffixes(paths, AUDIO_SUFFIXES)):
            raise InputError(
                f"{folder} holds no audio. Give a folder of WAV, FLAC, MP3 or Ogg files, or a file of tensors."
            )
        dataset = audio_dataset(folder, used, request, reader)
        used += [each for each in paths if each.stem == "metadata" or each.suffix == ".txt"] * any(
            x.truth for x in dataset.samples
        )
    elif (used := with_suffixes(paths, IMAGE_SUFFIXES)) and reader.sees and not with_suffixes(paths, TABLE_SUFFIXES):
        name, contents = named_by_files(folder, used)
        dataset = uncaptioned_dataset(Dataset(name, [], contents), used, request, reader)
    elif used and not reader.sees and (reader.has_processor or not shards):
        dataset = image_dataset(folder, used, request, reader)
    elif shards and reader.main_input == "input_ids":
        split, names, _ = choose_split(splits_by_name(shards), "", request.seed is None, str(folder))
        used = [folder / name for name in names]
        contents = hashlib.sha256("".join(map(sha256, used)).encode()).hexdigest()
        named = Dataset(folder.resolve().name, [], contents, split=split or None)
        dataset = _of_files(named, used[0], used, request, reader)
        used += with_suffixes(paths, IMAGE_SUFFIXES) if any(each.pictures for each in dataset.samples) else []
    else:
        kinds = "images, tables or text files" if reader.main_input == "input_ids" else "images"
        raise InputError(f"{folder} holds no {kinds}. Give a folder of those, or one file of text or tensors.")
    # Spark leaves an empty _SUCCESS beside its parts.
    unused = [path.relative_to(folder) for path in sorted({*paths} - {*used}) if path.name != "_SUCCESS"]
    return replace(dataset, notes=dataset.notes + [f"Not used of {dataset.name}: {listing(unused)}."] * bool(unused))


def _of_files(named: Dataset, first: Path, files: Iterable[Path], request: Request, reader: Reader) -> Dataset:
    if first.suffix.lower() in TENSOR_SUFFIXES:
        return tensor_dataset(named, first, request, reader)
    if (suffix := format_of(first)) not in (*TABLE_SUFFIXES, *TEXT_SUFFIXES):
        known = listing((".txt", *TABLE_SUFFIXES, *TENSOR_SUFFIXES), 9)
        raise InputError(
            f"ptq cannot read {suffix} files such as {request.data}. It reads {known}, and images or audio in a folder."
        )
    if suffix in TABLE_SUFFIXES and has_tagged_words(first, reader):
        return tagged_dataset(named, files, request, reader)
    if suffix in TABLE_SUFFIXES and (columns := paired_columns(first, request.column, reader)):
        return pair_dataset(named, files, columns, request, reader)
    return text_dataset(named, files, suffix, request, reader)
