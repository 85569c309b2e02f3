"""A model's layout, learnt from llama.cpp's own float conversion of it.

Each row of the template is looked up among the source's by its values. That finds renamed, reordered, split and merged
tensors without knowing the family, and it finds a template of another model.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, groupby
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from gguf.gguf_writer import GGUFValue

from ptq_cli.base.dtypes import WEIGHT_DTYPES, narrow, widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.formats.layout import as_matrix
from ptq_cli.models.graph import OUTPUT_AXES, ModuleGraph
from ptq_cli.targets.gguf.layout import FileTensor, GgufLayout, Part
from ptq_cli.targets.gguf.own_layout import safe_name
from ptq_cli.targets.gguf.reader import GgufFile, GgufTensor, read_gguf

# The converter computes these, so the source does not hold their values.
_COMPUTED = re.compile(r"rope_\w+\.weight|.*\.ssm_a")
_OWN_KEYS = re.compile(r"general\.(architecture|alignment|file_type|quantization_version)|split\..*")
_WEB_ADDRESS = re.compile(rb"https?://[^/\s]+(/[^/\s]+)*/?")
_MOST_PIECES = 3


def layout_of_template(path: Path, source: Checkpoint, graph: ModuleGraph, ties: Container[str]) -> GgufLayout:
    """The template's metadata and tensors, with the source's layers in place of theirs. `ties` only repeat others."""
    template = read_gguf(path)
    if any(each.is_quantized and each.type != Type.MXFP4 for each in template.tensors.values()):
        raise InputError(f"The template {path} is quantized. Convert the model with --outtype f16, bf16 or f32.")
    kinds = (*OUTPUT_AXES, "embedding", "head")
    roles = {name: role for name, role in graph.roles.items() if role.kind in kinds and name not in ties}
    axes = {name: OUTPUT_AXES.get(role.kind, 0) for name, role in roles.items() if len(source.tensors[name].shape) == 2}
    index, used = cache(lambda dtype: _RowIndex(source, axes, dtype)), set[str]()
    tensors = []
    for each in template.tensors.values():
        tensor = FileTensor(each.name, each.shape, constant=(Type[each.type.name], each.data))
        if len(each.shape) > 1 and tensor.can_be_a_layer:
            tensor = index("F32" if each.is_quantized else each.type.name).placed(tensor, each, used)
        used.update(part.source for part in tensor.parts)
        tensors.append(tensor)
    # Where a part of a source is transposed, that source is no layer, and its other parts are rounded alike.
    arranged = {each.parts[0].source for each in tensors if each.arrange}
    tensors = [
        _arranged(x) if not x.arrange and len(x.parts) == 1 and x.parts[0].source in arranged else x for x in tensors
    ]
    others = [template.tensors[each.name] for each in tensors if not (each.parts or _COMPUTED.fullmatch(each.name))]
    unmatched, copied = _match_in_any_order(others, source, source.tensors.keys() - used)
    layers = (name for name, role in roles.items() if role.kind in OUTPUT_AXES and not re.search("mtp|nextn", name))
    _require_same_model(template, source, unmatched, [name for name in layers if name not in used | copied])
    metadata = {
        key: each
        for key, each in template.metadata.items()
        if not (_OWN_KEYS.fullmatch(key) or each.value == [] or _has_path(key, each.value))
    }
    is_phi3 = re.search("(?i)phi-?3", template.text("general.name") or "") is not None
    metadata["general.name"] = GGUFValue(safe_name(source.name, is_phi3), GGUFValueType.STRING)
    return GgufLayout(template.text("general.architecture") or "", metadata, tensors)


def _arranged(tensor: FileTensor) -> FileTensor:
    return replace(tensor, constant=None, arrange=partial(tensor.picked, tensor.parts[0]))


def _has_path(key: str, value: object) -> bool:
    """Whether it is a description that may name a local folder. The converter copies those from config and card."""
    texts = (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, bytes))
    is_description = key.startswith(("general.", "quantize."))
    return is_description and any(re.search(rb"[/\\]", _WEB_ADDRESS.sub(b"", each)) for each in texts)


def _require_same_model(template: GgufFile, source: Checkpoint, unmatched: list[str], missing: list[str]) -> None:
    if unmatched or missing:
        cause = f"the values of {listing(unmatched)} are not its own" if unmatched else f"it lacks {listing(missing)}"
        raise InputError(
            f"The template {template.path} is not a conversion of {source.name}: {cause}. Convert this very checkpoint."
        )


class _RowIndex:
    """The hash of every row of the source's matrices, after rounding to `dtype`."""

    def __init__(self, source: Checkpoint, axes: Mapping[str, int], dtype: str) -> None:
        self._source, self._axes, self._dtype = source, axes, dtype
        self._by_name = {name: _row_hashes(self._matrix(name)) for name in axes}
        self._names, hashes = list(axes), np.concatenate([np.zeros(0, np.int64), *self._by_name.values()])
        self._order = np.argsort(hashes, kind="stable")
        self._sorted = hashes[self._order]
        self._starts = np.cumsum([0, *map(len, self._by_name.values())])

    @np.errstate(over="ignore")
    def _matrix(self, name: str) -> np.ndarray:
        return widen(narrow(widen(as_matrix(self._source.tensors[name].read(), self._axes[name])), self._dtype))

    def placed(self, tensor: FileTensor, stored: GgufTensor, used: Container[str]) -> FileTensor:
        """`tensor` with the parts that give its `stored` values: as rows, as columns that moved, or transposed."""
        values, (*outer, height, width) = stored.values(), tensor.shape
        if parts := self._find(values, used) or self._with_moved_columns(values, used):
            return replace(tensor, parts=parts)
        if len(parts := self._find(values.reshape(-1, height, width).swapaxes(1, 2).reshape(-1, height), used)) != 1:
            return tensor
        axis = self._axes[parts[0].source]

        def transposed(weight: np.ndarray) -> np.ndarray:
            return tensor.picked(parts[0], weight, axis).reshape(*outer, width, height).swapaxes(-1, -2)

        return replace(tensor, parts=parts, constant=None, arrange=transposed)

    def _with_moved_columns(self, values: np.ndarray, used: Container[str]) -> tuple[Part, ...]:
        alike = (n for n, axis in self._axes.items() if not axis and self._source.tensors[n].shape == values.shape)
        for name in (name for name in alike if name not in used):
            first = widen(narrow(widen(self._source.tensors[name].read(slice(0, 1))), self._dtype))
            if not np.array_equal(np.sort(first[0]), np.sort(values[0])):
                continue
            ours, theirs = _row_hashes(self._matrix(name).T), _row_hashes(values.T)
            order = ours.argsort(kind="stable")[theirs.argsort(kind="stable").argsort()]
            if np.array_equal(ours[order], theirs):
                length = int(np.gcd.reduce([len(order), *np.flatnonzero(np.diff(order) != 1) + 1]))
                return (Part(name, None, tuple((order[::length] // length).tolist())),)
        return ()

    def _find(self, values: np.ndarray, used: Container[str]) -> tuple[Part, ...]:
        """The source's rows that make up `values`, or none unless all are found."""
        hashes = _row_hashes(values)
        first, last = (np.searchsorted(self._sorted, hashes, side) for side in ("left", "right"))
        if (first == last).any():
            return ()
        holders = self._holders(self._order[first[0] : last[0]])
        if whole := [name for name in (self._names[i] for i in holders) if np.array_equal(self._by_name[name], hashes)]:
            return (Part(min(whole, key=lambda name: name in used)),)
        rows, is_unique = self._order[first], last - first == 1
        # A row that occurs twice, as one of zeros does, is taken from a tensor that gives this one other rows.
        neighbours = np.unique(self._holders(rows[is_unique]))
        for at in np.flatnonzero(~is_unique):
            twins = self._order[first[at] : last[at]]
            rows[at] = twins[np.isin(self._holders(twins), neighbours).argmax()]
        holders = self._holders(rows)
        runs = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(holders)) + 1)
        return tuple(Part(self._names[holders[run[0]]], rows[run] - self._starts[holders[run[0]]]) for run in runs)

    def _holders(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, rows, "right") - 1


def _row_hashes(matrix: np.ndarray) -> np.ndarray:
    # Adding 0 makes -0 like it, as MXFP4's decoders differ there.
    return np.fromiter((hash((row + 0).tobytes()) for row in matrix), np.int64, len(matrix))


def _match_in_any_order(tensors: list[GgufTensor], source: Checkpoint, names: set[str]) -> tuple[list[str], set[str]]:
    """The `tensors` whose values no source tensor among `names` has, and the source tensors that the others have.

    The converter may have transposed one, added 1 to a norm, or cut one into a few pieces within its block.
    """
    floats = [source.tensors[name] for name in sorted(names) if source.tensors[name].dtype in WEIGHT_DTYPES]

    @cache
    def by_checksum(dtype: str, size: int) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for each in (each for each in floats if each.size == size):
            for offset in (0, 1) if len(each.shape) == 1 else (0,):
                found.setdefault(_checksum(widen(narrow(widen(each.read()) + offset, dtype))), []).append(each.name)
        return found

    unmatched, copied = [], set()
    for _, block in groupby(sorted(tensors, key=block_of), block_of):
        left = {each: _checksum(each.values()) for each in block}
        for count in range(1, _MOST_PIECES + 1):
            for pieces in combinations(list(left), count):
                sums = by_checksum(pieces[0].type.name, sum(each.size for each in pieces))
                if left.keys() >= set(pieces) and (found := sums.get(sum(left[each] for each in pieces) % 2**64)):
                    copied.update(found)
                    left = {each: checksum for each, checksum in left.items() if each not in pieces}
        unmatched += [each.name for each in left]
    return unmatched, copied


def block_of(tensor: GgufTensor) -> str:
    return match[0] if (match := re.match(r".*?\d+\.", tensor.name)) else ""


def _checksum(values: np.ndarray) -> int:
    """A hash of float32 values that ignores their order, and adds up over pieces."""
    words = (values.ravel() + np.float32(0)).view(np.uint32).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return int(((words ^ (words >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)).sum())
