"""The rows of `ptq inspect` for experts: one for each layer of them, or opened, one for each matrix."""

import math

from ptq_cli.models.graph import expert_place
from ptq_cli.release.records import summary_of_parts
from ptq_cli.report.formats import Document, scheme_label


def with_experts_opened(document: Document) -> Document:
    """The document with each stack's matrices in its place. Those of experts gain `tokens`, if any were counted."""
    tensors: dict[str, Document] = {}
    for name, record in document["tensors"].items():
        tensors |= record.get("parts") or {name: record}
    counts = document.get("expert_tokens") or {}
    for name, record in tensors.items():
        if (place := expert_place(name)) and place.number < len(seen := counts.get(place.layer, ())):
            tensors[name] = record | {"tokens": [seen[place.number]]}
    return document | {"tensors": tensors}


def with_experts_folded(document: Document) -> Document:
    """The document with one entry for a layer's quantized experts of one scheme, which has their `experts` count."""
    rows: dict[tuple[str, str], dict[str, Document]] = {}
    for name, record in with_experts_opened(document)["tensors"].items():
        place = expert_place(name) if "scale_max" in record else None
        rows.setdefault((place.layer, scheme_label(record)) if place else (name, ""), {})[name] = record
    tensors: dict[str, Document] = {}
    for (name, label), parts in rows.items():
        if not label:
            tensors |= parts
            continue
        by_expert = {each.rsplit(".", 2)[0]: record.get("tokens", []) for each, record in parts.items()}
        tokens = [count for counts in by_expert.values() for count in counts]
        size = sum(math.prod(each["shape"]) for each in parts.values())
        own = {"experts": len(by_expert), "tokens": tokens, "shape": [size]}
        tensors[f"{name} ({label})" if name in tensors else name] = summary_of_parts(parts) | own
    return document | {"tensors": tensors}
