"""A folder of audio files. A long recording is cut into windows."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import soundfile
import soxr
import torch
from torch import Tensor

from ptq_cli.base.errors import InputError, listing, message_of
from ptq_cli.base.user_code import blaming
from ptq_cli.data.files import named_by_files, read_text, with_suffixes
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample, Truth
from ptq_cli.data.tables import TABLE_SUFFIXES, read_rows
from ptq_cli.models.architecture import quietly

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")
_SECONDS, _LEAST_SECONDS = 30, 0.25
_TRANSCRIPTS = ("transcription", "text", "sentence")
_MOST_FRAMES = 1 << 36
_MOST_TOKENS, _TRANSCRIBED_AT_ONCE = 128, 8


class _Window(NamedTuple):
    path: Path
    start: int
    frames: int


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    """Read from start to end. soundfile seeks after each read, which fails at the end of a FLAC of unknown length."""

    def seekable(self) -> bool:
        return False


def audio_dataset(folder: Path, paths: list[Path], request: Request, reader: Reader) -> Dataset:
    seconds = getattr(reader.feature_extractor, "chunk_length", _SECONDS)
    windows = {path: _windows(path, seconds) for path in paths}
    if not any(windows.values()):
        raise InputError(f"Every recording in {folder} is shorter than {_LEAST_SECONDS} s.")
    notes = []
    if short := [path.name for path in paths if not windows[path]]:
        which = "Each of " * (len(short) > 1) + listing(short)
        notes.append(f"{which} is shorter than {_LEAST_SECONDS} s, and is left out.")
    drawn, spare = request.draw_apart([each for own in windows.values() for each in own])
    inputs = [_features(each, reader) for each in (*drawn, *spare)]
    samples = _transcribed(inputs, reader) if reader.is_encoder_decoder else list(map(Sample, inputs))
    said = _transcripts(folder, paths)
    for index, window in enumerate((*drawn, *spare)):
        if window.path in said and len(windows[window.path]) == 1:
            samples[index] = replace(samples[index], truth=Truth(transcript=said[window.path]))
    name, contents = named_by_files(folder, paths)
    return Dataset(name, samples[: len(drawn)], contents, notes=notes, held_back=samples[len(drawn) :])


def _transcripts(folder: Path, paths: list[Path]) -> dict[Path, str]:
    """From a .txt beside each recording, or a table called metadata, as in Hugging Face's audio folders."""
    said = {path: "".join(read_text(file)) for path in paths if (file := path.with_suffix(".txt")).is_file()}
    for table in with_suffixes(sorted(folder.rglob("metadata.*")), TABLE_SUFFIXES):
        for row in read_rows(table, ("file_name", *_TRANSCRIPTS)):
            if isinstance(text := next(filter(None, map(row.get, _TRANSCRIPTS)), None), str):
                said[table.parent / str(row.get("file_name"))] = text
    return said


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is not readable audio ({message_of(error)}). Remove it, or convert it to WAV.")


def _windows(path: Path, seconds: float) -> list[_Window]:
    try:
        with _Stream(path) as file:
            size, least, frames = int(seconds * file.samplerate), int(_LEAST_SECONDS * file.samplerate), file.frames
            if frames > _MOST_FRAMES:  # an encoder that wrote to a pipe could not state the length
                frames = sum(iter(lambda: len(file.read(size, dtype="int16")), 0))
    except soundfile.SoundFileError as error:
        raise _unreadable(path, error) from None
    return [_Window(path, start, min(size, frames - start)) for start in range(0, frames - least + 1, size)]


def _features(window: _Window, reader: Reader) -> dict[str, Tensor]:
    try:
        with _Stream(window.path) as file:
            file.seek(window.start)
            channels, rate = file.read(window.frames, dtype="float32", always_2d=True), file.samplerate
    except soundfile.SoundFileError as error:
        raise _unreadable(window.path, error) from None
    extract, name = reader.feature_extractor, reader.main_input
    wave = soxr.resample(channels.mean(axis=1), rate, extract.sampling_rate)
    return {name: extract(wave, sampling_rate=extract.sampling_rate, return_tensors="pt")[name][0]}


def _transcribed(inputs: list[dict[str, Tensor]], reader: Reader) -> list[Sample]:
    """Gives the decoder what the original model hears, with the tokens for language and task that it chooses."""
    model = reader.whole_model()
    # Whisper would otherwise leave those first tokens out of its result.
    whole = {"force_unique_generate_call": True} if reader.config.model_type == "whisper" else {}
    most = min(_MOST_TOKENS, getattr(reader.config, "max_target_positions", _MOST_TOKENS))
    alone = (Dataset("", [Sample(each)], None).batches()[0] for each in inputs)  # which keeps their order
    ends, samples = torch.tensor(model.generation_config.eos_token_id or []), []
    for batch in Dataset("", list(map(Sample, inputs)), None).batches(_TRANSCRIBED_AT_ONCE) if whole else alone:
        with quietly(), blaming("Transcribing the audio"), torch.no_grad():
            written = model.generate(**batch.inputs, max_length=most, do_sample=False, num_beams=1, **whole)
        for row, tokens in enumerate(written):
            tokens = tokens[: 2 + int((torch.isin(tokens[1:], ends).cumsum(0) == 0).sum())]
            own = {name: each[row] for name, each in batch.inputs.items()}
            samples.append(Sample(own | {"decoder_input_ids": tokens[:-1]}, tokens[1:]))
    return samples
