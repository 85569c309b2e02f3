"""What each runtime would reject or misread. docs/runtimes.md has the versions that the rules come from."""

from collections.abc import Iterator

from ptq_cli.errors import listing
from ptq_cli.formats.elements import E4M3, E5M2, IntFormat
from ptq_cli.formats.schemes import Scheme
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.plan import Layer
from ptq_cli.plan.roles import OUTPUT_AXES, Anatomy, is_expert

SERVING = ("vllm", "sglang")
_SERVED_GROUPS = (32, 64, 128)


def objections(target: str, layers: list[Layer], anatomy: Anatomy) -> Iterator[str]:
    """Half-sentences on why `target` cannot run these layers from the compressed-tensors layout."""
    for layer in layers:
        problem = _inexpressible(layer) or (_unserved(layer, target) if target in SERVING else _unloaded(layer))
        if problem:
            yield f"{problem} ({layer.name})"
    yield from _expert_objections(target, layers, anatomy)
    if target in SERVING:
        yield from fused_objections(layers, anatomy)


def takes_negative_scales(target: str, layer: Layer) -> bool:
    """SGLang runs dense integer layers on Marlin, which just multiplies by the scale. vLLM has a dozen kernels."""
    return target not in SERVING or (target == "sglang" and not is_expert(layer.name))


def fused_objections(layers: list[Layer], anatomy: Anatomy) -> Iterator[str]:
    by_name = {layer.name: layer for layer in layers}
    for names in fused_sets(name for name, role in anatomy.roles.items() if role.kind in OUTPUT_AXES):
        schemes = [by_name[name].scheme if name in by_name else None for name in names]
        if len({scheme and scheme.label for scheme in schemes}) > 1:
            members = (f"{n} is {s.label if s else 'float'}" for n, s in zip(names, schemes, strict=True))
            yield f"fused layers need one scheme, but {listing(members)}"
        elif schemes[0] and schemes[0].block.granularity == "tile":
            height = schemes[0].block.rows or 1
            for name in names[:-1]:
                if by_name[name].shape[0] % height:
                    yield f"tiles of {height} rows would straddle the end of {name}, which is fused to the next"


def _inexpressible(layer: Layer) -> str | None:
    if layer.role.kind != "linear":
        return f"the compressed-tensors layout has no {layer.role.kind} layers"
    if not layer.name.endswith(".weight"):
        return "the compressed-tensors layout holds only a module's `weight`"
    if layer.scheme.element == E5M2:
        return "the compressed-tensors layout has no e5m2"
    if layer.scheme.scale_storage == "coded":
        return "the compressed-tensors layout has no coded scales, though a named --target would get them expanded"
    if layer.scheme.zero_points == "real":
        return "the compressed-tensors layout has no real zero points, though a named --target would get whole ones"
    return None


def _unloaded(layer: Layer) -> str | None:
    """What transformers cannot load or run."""
    activations = layer.scheme.activations
    if activations and (size := activations.block.columns) and layer.shape[1] % size:
        return f"transformers needs widths that groups of {size} activations divide, and this is {layer.shape[1]}"
    return None


def _unserved(layer: Layer, target: str) -> str | None:
    scheme = layer.scheme
    granularity, bits = scheme.block.granularity, scheme.element.bits
    if scheme.is_weight_only_integer:
        if target == "sglang" and bits not in (4, 8):
            return "weight-only integers must have 4 or 8 bits"
        if granularity not in ("channel", "group"):
            return "weight-only integers need a scale per channel or group"
        if granularity == "group" and scheme.block.columns not in _SERVED_GROUPS:
            return f"its kernels take groups of {listing(_SERVED_GROUPS)}, not {scheme.block.columns}"
    elif isinstance(scheme.element, IntFormat):
        if scheme.zero_points != "none" or granularity not in ("tensor", "channel"):
            return "8-bit activations need symmetric weights with a scale per tensor or channel"
    elif scheme.scale_storage == "float":
        if scheme.block.label not in (("128x128",) if scheme.name == "fp8-block" else ("tensor", "channel")):
            return "FP8 needs a scale per tensor or channel, or the 128x128 tiles of fp8-block"
    elif scheme.scale_storage == "e8m0" and scheme.activations is None:
        return f"it would quantize the activations of {scheme.name} too"
    return None


def _expert_objections(target: str, layers: list[Layer], anatomy: Anatomy) -> Iterator[str]:
    experts = [name for name, role in anatomy.roles.items() if role.kind == "linear" and is_expert(name)]
    schemes = [layer.scheme for layer in layers if is_expert(layer.name)]
    if experts and (len(schemes) < len(experts) or len(set(schemes)) > 1):
        yield "one scheme serves all experts, so none can be ignored or differ"
    elif schemes and not _suits_experts(schemes[0]):
        yield f"{target} rejects or misreads experts in {schemes[0].label}"


def _suits_experts(scheme: Scheme) -> bool:
    if scheme.is_weight_only_integer:
        return scheme.zero_points == "none" and scheme.block.rows == 1
    return scheme.name.startswith("mxfp4") or (scheme.element == E4M3 and scheme.block.granularity == "channel")
