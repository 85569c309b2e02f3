"""Writing a release as one GGUF file for llama.cpp, a few rows at a time."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ptq_cli.base.dtypes import WEIGHT_DTYPES, widen
from ptq_cli.base.errors import InputError, listing, require_fit
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.finite import read_finite
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.export.gguf_blocks import BLOCK, WHAT_WORKS, Drift, block_type, carried_rows
from ptq_cli.export.gguf_model import EMBEDDINGS, HEAD, Expected, GgufModel
from ptq_cli.export.gguf_tokenizer import GgufTokenizer
from ptq_cli.formats.quantized import row_slices
from ptq_cli.release.destination import check_absent, staged_file
from ptq_cli.release.figures import figure
from ptq_cli.release.manifest import KeptRecord
from ptq_cli.release.reader import Release, open_release
from ptq_cli.release.stored import StoredLayer

Embeddings = Literal["q8_0", "float"]

_SLICE = 1 << 20
_MOST_DRIFT = 0.01
_Q8_0_LARGEST = 127 * 65504


@dataclass(frozen=True)
class _Tensor:
    name: str
    expected: Expected
    type: Type
    stored: StoredLayer | StoredTensor

    @property
    def size(self) -> int:
        return math.prod(self.expected.shape)

    @property
    def nbytes(self) -> int:
        weights, nbytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.size // weights * nbytes


def export_gguf(path: str, output: Path, progress: Progress, embeddings: Embeddings = "q8_0") -> dict[str, Any]:
    """Writes the release's own codes as GGUF blocks. `embeddings` is the type of the embeddings and the head."""
    release = open_release(path)
    check_absent(output)
    model = GgufModel(release.checkpoint)
    tensors = _plan(release, model, embeddings)
    tokenizer = GgufTokenizer(release.checkpoint.folder, model.config)
    release.require_intact()
    drifts = {tensor.name: Drift() for tensor in tensors}
    with staged_file(output) as partial, release.checkpoint.unchanged():
        _write_header(partial, release.manifest.source.name, model, tokenizer, tensors)
        progress.start("Exporting", sum(tensor.size for tensor in tensors))
        with partial.open("ab") as file:
            _append(file, [])
            for values in model.constants.values():
                _append(file, [values])
            for tensor in tensors:
                _append(file, _rows(tensor, drifts[tensor.name]))
                progress.advance(tensor.size)
    inexact = {name: drift for name, drift in drifts.items() if drift.inexact}
    notes = release.warnings + model.notes + tokenizer.notes
    if worst := max(inexact, key=lambda name: inexact[name].relative_error, default=None):
        notes.append(
            f"fp16 cannot hold {sum(each.inexact for each in inexact.values()):,} scales or offsets exactly, in "
            f"{len(inexact)} layers. {worst} moved most, by {inexact[worst].relative_error:.1e} of its norm."
        )
    if release.quantizes_activations:
        notes.append("A GGUF file holds the weights only. llama.cpp quantizes activations in its own way.")
    for note in notes:
        progress.warn(note)
    return {
        "bytes": output.stat().st_size,
        "architecture": model.name,
        "types": dict(Counter(tensor.type.name for tensor in tensors).most_common()),
        "inexact_scales": {
            name: {"count": drift.inexact, "relative_error": figure(drift.relative_error)}
            for name, drift in inexact.items()
        },
        "notes": notes,
    }


def _plan(release: Release, model: GgufModel, embeddings: Embeddings) -> list[_Tensor]:
    expected = model.tensors()
    records = {name: each for name, each in release.manifest.stored.items() if not name.endswith(".inv_freq")}
    origins = {name: name for name in expected}
    ends = [records[name] for name in (EMBEDDINGS, HEAD) if name in records]
    if model.config.tie_word_embeddings and (len(ends) < 2 or any(getattr(each, "tied_to", None) for each in ends)):
        del origins[HEAD]
        origins[EMBEDDINGS] = HEAD if HEAD in records and EMBEDDINGS not in records else EMBEDDINGS
    misfits = [
        name
        for name, record in records.items()
        if name in expected and (tuple(record.shape) != expected[name].shape or record.dtype not in WEIGHT_DTYPES)
    ]
    problems = {
        "needs": [name for name in origins.values() if name not in records],
        "has no place for": [name for name in records if name not in expected],
        "has another shape or dtype for": misfits,
    }
    require_fit(f"GGUF's {model.name} architecture", release.checkpoint.folder, problems)
    tensors, refused = [], []
    for name, origin in origins.items():
        record, shape = records[origin], expected[name].shape
        if isinstance(record, KeptRecord):
            is_rounded = embeddings == "q8_0" and name in (EMBEDDINGS, HEAD) and shape[1] % BLOCK == 0
            # llama.cpp aborts on norms and biases in any other type.
            kind = Type.F32 if len(shape) == 1 else Type.Q8_0 if is_rounded else Type[record.dtype]
            tensors.append(_Tensor(origin, expected[name], kind, release.kept(origin, record)))
            continue
        layer = release.layer(origin, record)
        if misfit := layer.misfits():
            raise InputError(f"{misfit[0]} Copy or quantize {release.checkpoint.folder} again.")
        if shape[1] % BLOCK:
            raise InputError(
                f"{origin} has rows of {shape[1]} weights, and GGUF's blocks need a multiple of {BLOCK}. "
                "Quantize again with --ignore for such layers."
            )
        if carrier := block_type(layer.layout):
            tensors.append(_Tensor(origin, expected[name], carrier, layer))
        else:
            refused.append(layer)
    if refused:
        advice = " For a budget, set budget.schemes and --group-size 32." if release.manifest.budget else ""
        raise InputError(
            f"GGUF has no form for {listing(dict.fromkeys(each.scheme.label for each in refused))} "
            f"({listing((each.name for each in refused), 1)}). Quantize with {WHAT_WORKS}.{advice}"
        )
    return tensors


def _append(file: BinaryIO, pieces: Iterable[np.ndarray]) -> None:
    """Writes a tensor's data, and pads the file to where the next one starts."""
    file.writelines(piece.tobytes() for piece in pieces)
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_header(path: Path, title: str, model: GgufModel, tokenizer: GgufTokenizer, tensors: list[_Tensor]) -> None:
    writer = gguf.GGUFWriter(path, model.name)
    writer.add_type(gguf.GGUFType.MODEL)
    # llama.cpp changes the tokenizer of any model with such a name, and fails if it lacks that model's tokens.
    writer.add_name(re.sub(r"(?i)(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", " ", title))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[tensor.type.name] += tensor.size * isinstance(tensor.stored, StoredLayer)
    commonest = weights.most_common(1)[0][0].replace("MXFP4", "MXFP4_MOE")  # its only label, with experts or not
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{commonest}"])
    model.add_to(writer)
    tokenizer.add_to(writer)
    for name, values in model.constants.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for each in tensors:
        writer.add_tensor_info(each.expected.gguf_name, each.expected.shape, np.dtype("f4"), each.nbytes, each.type)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _rows(tensor: _Tensor, drift: Drift) -> Iterator[np.ndarray]:
    height, head = tensor.expected.shape[0], tensor.expected.paired_rows
    slices = list(row_slices((height, tensor.size // height), _SLICE, head or 1))
    if isinstance(stored := tensor.stored, StoredLayer):
        pieces = carried_rows(stored, slices, drift)
    else:
        pieces = (_converted(read_finite(stored, rows), tensor) for rows in slices)
    for piece in pieces:
        yield piece.reshape(len(piece) // head, 2, head // 2, -1).swapaxes(1, 2) if head else piece
    if drift.relative_error > _MOST_DRIFT:
        raise InputError(
            f"The scales of {tensor.name} are beyond the range of fp16, in which GGUF stores them. "
            "Quantize again with --ignore for that layer."
        )


def _converted(values: np.ndarray, tensor: _Tensor) -> np.ndarray:
    if tensor.type != Type.Q8_0:
        return widen(values) if tensor.type == Type.F32 else values
    if np.abs(values := widen(values)).max() > _Q8_0_LARGEST:
        raise InputError(f"{tensor.name} has values beyond the range of Q8_0. Use --embeddings float.")
    with np.errstate(all="ignore"):  # the reciprocal of a vanishing scale
        return gguf.quantize(values, Type.Q8_0)
