"""What `ptq inspect` and `ptq diff` can tell of a GGUF file. Tensors go by the file's names."""

from functools import cached_property

import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import sha256
from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.schemes import scheme_key
from ptq_cli.release.figures import figure, outliers, scale_figures
from ptq_cli.release.keys import digest
from ptq_cli.release.manifest import Summary
from ptq_cli.report.compared import Compared, sections_of, side_of
from ptq_cli.report.documents import release_document
from ptq_cli.report.foreign import without_manifest
from ptq_cli.report.formats import Document
from ptq_cli.report.names import filtered, find
from ptq_cli.targets.gguf.reader import GgufTensor, NewerType
from ptq_cli.targets.gguf.release import GgufRelease, scales_in

_FROM_MANIFEST = ("sqnr_db", "clipped", "inputs", "fallback", "strategy", "rounding")
_LONGEST_SHOWN = 80


class GgufInspector:
    """Like `Inspector`. Where the file has a manifest, a tensor also has the errors of the worst layer in it."""

    def __init__(self, release: GgufRelease) -> None:
        release.require_intact(hashes=False)
        self._release, self._tensors, self.name = release, release.file.tensors, release.file.path.name

    def document(self, tensor: str | None, filter: str | None) -> Document:
        names, manifest = list(self._tensors), self._release.manifest
        chosen = None if tensor is None else self._tensors[find(tensor, names)]
        if chosen and not chosen.is_quantized:
            raise InputError(f"{chosen.name} is not quantized ({chosen.type.name}), so it has no scales.")
        names = [chosen.name] if chosen else names if filter is None else filtered(filter, names)
        document = release_document(manifest, None) if manifest else without_manifest("gguf")
        if unknown := self._release.file.undecodable:
            document["notes"].append(f"The gguf package cannot decode {', '.join(unknown)}, so no scales are shown.")
        types = {each.type.name for each in self._tensors.values() if each.is_quantized}
        if others := types - {*BLOCK_TYPES, *unknown}:
            document["notes"].append(f"For {', '.join(sorted(others))}, the largest of 32 weights stands for a scale.")
        document |= {"architecture": self._release.file.text("general.architecture"), "metadata": self.metadata}
        document |= {"summary": self.summary, "tensors": {name: self.record(name) for name in names}}
        if chosen:
            scales = scales_in(chosen)
            peaks = abs(scales).max(axis=1)
            document |= {"tensor": chosen.name, "scales": scales.tolist(), "outliers": outliers(peaks)}
        return {"kind": "quantized", **document}

    def channel_ranges(self, name: str) -> np.ndarray:
        scales = np.abs(scales_in(self._tensors[name]))
        return np.stack([scales.min(axis=1), scales.max(axis=1)], axis=1)

    def compared(self) -> Compared:
        self._release.require_intact()
        file, tensors = self._release.file, self._tensors
        return Compared(
            sections_of(self._release.manifest) | {"summary": self.summary, "metadata": self.metadata},
            {"the GGUF file": sha256(file.path)},
            file.nbytes,
            {name: side_of(self.record(name)) for name in tensors},
            lambda name: [tensors[name].data],
            lambda name: scales_in(tensors[name]),
        )

    @cached_property
    def summary(self) -> Document:
        quantized, kept = ([t for t in self._tensors.values() if t.is_quantized == kind] for kind in (True, False))
        weights, manifest = sum(each.size for each in quantized), self._release.manifest
        return (manifest.summary.model_dump(mode="json") if manifest else dict.fromkeys(Summary.model_fields)) | {
            "bytes": self._release.file.nbytes,
            "quantized_tensors": len(quantized),
            "kept_tensors": len(kept),
            "quantized_weights": weights,
            "kept_weights": sum(each.size for each in kept),
            "bits_per_weight": figure(8 * sum(each.data.nbytes for each in quantized) / max(weights, 1)),
        }

    @cached_property
    def metadata(self) -> Document:
        """The file's keys. A long text or a list stands as its length and a hash."""
        shown = {key: _shown(each.value) for key, each in self._release.file.metadata.items()}
        if (label := shown.get("general.file_type")) in list(LlamaFileType):
            shown["general.file_type"] = LlamaFileType(label).name.removeprefix("MOSTLY_")  # type: ignore[arg-type]
        return shown

    def record(self, name: str) -> Document:
        tensor = self._tensors[name]
        record: Document = {"shape": list(tensor.shape), "dtype": tensor.type.name, "quantized": tensor.is_quantized}
        if not tensor.is_quantized:
            return record | {"reason": f"stored as {tensor.type.name}"}
        worst = self._release.worst_record(name)
        record |= worst.model_dump(mode="json", include={*_FROM_MANIFEST}) if worst else dict.fromkeys(_FROM_MANIFEST)
        record |= {"scheme": scheme_key(tensor.type.name), "storage": _storage(tensor), "worst_channels": []}
        record["bits_per_weight"] = figure(8 * tensor.data.nbytes / tensor.size)
        return record | (scale_figures(scales_in(tensor)) if tensor.is_decodable else {})


def _storage(tensor: GgufTensor) -> Document:
    kind = BLOCK_TYPES.get(tensor.type.name)
    group = kind.group if kind else None if isinstance(tensor.type, NewerType) else GGML_QUANT_SIZES[tensor.type][0]
    return {"scales": "gguf", "block": [1, group], "zero_points": "real" if kind and kind.has_offsets else "none"}


def _shown(value: object) -> object:
    if isinstance(value, bytes) and len(value) <= _LONGEST_SHOWN:
        return value.decode(errors="replace")
    if isinstance(value, bytes | list):
        return f"{len(value):,} {'bytes' if isinstance(value, bytes) else 'items'}, {digest(repr(value))[:12]}"
    return (figure(value) if np.isfinite(value) else str(value)) if isinstance(value, float) else value
