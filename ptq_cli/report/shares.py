"""Each layer's share of a calibrated model's loss, and the rule that would widen the worst."""

import json
import re

from ptq_cli.formats.schemes import SCHEMES
from ptq_cli.release.figures import figure
from ptq_cli.report.formats import Document

_WIDENED = 0.1


def with_loss_shares(document: Document) -> Document:
    """The document with `loss_share` in each tensor whose loss is known, and with a `widening` rule."""
    tensors = document["tensors"]
    losses = {name: loss for name, each in tensors.items() if (loss := (each.get("rounding") or {}).get("loss"))}
    if not losses:
        return document
    shares = {name: figure(each / sum(losses.values())) for name, each in losses.items()}
    worst = sorted(shares, key=shares.__getitem__, reverse=True)[: max(round(_WIDENED * len(shares)), 1)]
    is_in_blocks = (scheme := SCHEMES.get(tensors[worst[0]]["scheme"])) and scheme.block_type
    names = "|".join(re.escape(name.removesuffix(".weight")) for name in sorted(worst))
    rule = {"match": f"re:{names}", "scheme": "Q8_0" if is_in_blocks else "w8a16"}
    can_widen = any(tensors[name]["bits_per_weight"] < 8 for name in worst)
    widening = {"layers": len(worst), "loss_share": figure(sum(map(shares.__getitem__, worst))), "rule": rule}
    marked = {name: each | {"loss_share": shares[name]} if name in shares else each for name, each in tensors.items()}
    return document | {"tensors": marked} | ({"widening": widening} if can_widen else {})


def widening_lines(document: Document) -> list[str]:
    if not (widening := document.get("widening")):
        return []
    cause = f"The worst {widening['layers']} layers cause {widening['loss_share']:.0%} of the loss."
    return [f"{cause} To widen them, put this in a recipe for --config:", f"rules: [{json.dumps(widening['rule'])}]"]
