"""Whether transformers, vLLM or SGLang would load a release whole, with each module in the scheme of its tensors."""

import re
from collections.abc import Container, Iterator

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import Kind, expert_place
from ptq_cli.release.contents import Contents
from ptq_cli.release.declared import Declared, Group, Targets
from ptq_cli.targets.compressed.served import ServedModel, ServedModule
from ptq_cli.targets.compressed.target import SERVING, objections, takes_negative_scales
from ptq_cli.verification.result import Check, judged, skipped

# Their modules are not of a linear class in every model, so only a name is sure to reach them.
_FOUND_ONLY_BY_NAME: tuple[Kind, ...] = ("head", "router")
_LINEAR: tuple[Kind, ...] = ("linear", *_FOUND_ONLY_BY_NAME)


def target_problems(target: str, declared: Declared, contents: Contents) -> Iterator[str]:
    """Sentences on why `target` cannot run a folder: the planner's rules, and those that only files can break."""
    reasons = list(objections(target, contents.layers, contents.graph))
    for layer in contents.layers:
        serves_nvfp4 = target in SERVING and layer.scheme.scale_format.has_global_scale
        is_safe = takes_negative_scales(target, layer) and not serves_nvfp4
        if not is_safe and (layer.scales().values < 0).any():
            advice = f"quantize with --target {target}"
            reasons.append(f"it may pick a kernel that needs positive scales ({layer.name}); {advice}")
        if target in SERVING and layer.scheme.is_weight_only_integer and not layer.layout.packed:
            reasons.append(f"weight-only integers have to be packed ({layer.name})")
        if target not in SERVING and layer.layout.packed and layer.role.module in contents.graph.unpackable:
            reasons.append(f"it fails on this architecture's packed layers ({layer.name})")
    if target in SERVING:
        reasons += _served_lookup_problems(target, declared, contents)
    else:
        reasons += _transformers_lookup_problems(declared, contents)
    if target != "vllm" and declared.has_online_transforms:
        reasons.append("it passes over the transforms that the config asks for at run time")
    return (f"{target} cannot run this: {reason}." for reason in reasons)


def loader_check(checkpoint: Checkpoint, copied: Container[str], code: ModelCode, notes: list[str]) -> Check:
    """Has transformers load the headers. Tensors `copied` from the source may go unused, as they did there."""
    config = checkpoint.config or {}
    if "model_type" not in config:
        return skipped("loader", "config.json names no model for transformers to build.")
    from ptq_cli.models.architecture import UnknownModelError
    from ptq_cli.models.dry_load import can_dry_load, dry_load

    if not can_dry_load(checkpoint.tensors):
        return skipped("loader", "Trying packed experts without reading them needs compressed-tensors 0.19 or later.")
    try:
        report = dry_load(checkpoint, checkpoint.tensors, code)
    except InputError as error:
        if isinstance(error, UnknownModelError) and "auto_map" in config:
            return skipped("loader", "The model's code ships with it, and runs only with --trust-remote-code.")
        return judged("loader", [f"transformers cannot load it: {error}."], "")
    if dropped := [name for name in report.unexpected if name in copied]:
        notes.append(f"{report.loader} does not load {len(dropped)} tensors of the source, such as {dropped[0]}.")
    faults = (f"{fault}." for fault in report.faults(unused=copied))
    return judged("loader", faults, f"{report.loader} loads it with no tensor missing, unexpected or misshapen.")


class ServedLookup:
    """`targets` and `ignore` as vLLM or SGLang reads them for one model."""

    def __init__(self, model: ServedModel, declared: Declared) -> None:
        self._runtime = model.runtime
        self._targeted_by_members = (*model.runtime.targeted_by_members, *model.naming.targeted_by_members)
        self._ignored_by_members = (*model.runtime.ignored_by_members, *self._targeted_by_members)
        self._groups = {
            model.as_read(target): group for group in declared.config_groups.values() for target in group.targets
        }
        self._targets = _Entries(list(self._groups))
        self._ignore = _Entries([model.as_read(entry) for entry in declared.ignore or ()])

    def ignored_parts(self, module: ServedModule) -> set[bool]:
        """Whether the config ignores each part of a module: {True} if all, and both values if only some."""
        members = module.members if module.leaf in self._ignored_by_members else ()
        return {True} if self._is_ignored(module.name) else set(map(self._is_ignored, members))

    def group_of(self, module: ServedModule, is_linear: bool = True) -> Group | None:
        members = module.members if module.leaf in self._targeted_by_members else ()
        of_members = [self._targets.first_match(name) for name in members]
        found = {
            "name": self._targets.first_match(module.name),
            "members": of_members[0] if of_members and all(of_members) else None,
            "class": "Linear" if is_linear and "Linear" in self._groups else None,
        }
        return next((self._groups[target] for step in self._runtime.lookup if (target := found[step])), None)

    def _is_ignored(self, name: str) -> bool:
        parts = name.split(".")
        tails = (".".join(parts[start:]) for start in range(1, len(parts)) if self._runtime.ignores_by_suffix)
        return self._ignore.first_match(name) is not None or any(tail in self._ignore.places for tail in tails)


class _Entries:
    """Names and `re:` regexes, of which the first in the config's order wins."""

    def __init__(self, entries: list[str]) -> None:
        self.places = {entry: place for place, entry in enumerate(entries)}
        self._regexes = {entry: re.compile(entry[3:]) for entry in entries if entry.startswith("re:")}

    def first_match(self, name: str) -> str | None:
        matching = [entry for entry, regex in self._regexes.items() if regex.match(name)]
        return min([*matching, name] if name in self.places else matching, key=self.places.__getitem__, default=None)


def _served_lookup_problems(target: str, declared: Declared, contents: Contents) -> Iterator[str]:
    """A clause on each of the modules that vLLM or SGLang would build otherwise than they are stored."""
    model, roles = ServedModel(target, contents.config), contents.graph.roles
    lookup, stored = ServedLookup(model, declared), {layer.name: layer.scheme for layer in contents.layers}
    yield from (f"it loads this layer only in float ({name})" for name in stored if model.builds_in_float(name))
    for module in model.modules(name for name in _linear_weights(contents) if not model.builds_in_float(name)):
        schemes = {stored.get(weight) for weight in module.weights}
        if len(schemes) > 1:
            continue  # which the rule on fused layers reports
        is_linear = roles[module.weights[0]].kind not in _FOUND_ONLY_BY_NAME
        ignored, scheme = lookup.ignored_parts(module), schemes.pop()
        is_ignored = ignored == {True}
        group = None if is_ignored else lookup.group_of(module, is_linear)
        found = group.scheme() if group else None
        if len(ignored) > 1:
            yield f"the config ignores only some parts of its module {module.name}"
        elif is_linear and model.runtime.refuses_unlisted and not (is_ignored or group):
            yield f"its module {module.name} has to be in {'targets' if scheme else 'the ignore list'}"
        elif found != scheme:
            built, held = (each.label if each else "float" for each in (found, scheme))
            yield f"it would build its module {module.name} for {built}, but {module.weights[0]} is {held}"


def _transformers_lookup_problems(declared: Declared, contents: Contents) -> Iterator[str]:
    """A clause on each module that transformers, going by loaded names, would build otherwise than stored."""
    targets, stored = Targets(declared), {layer.name: layer.scheme for layer in contents.layers}
    for name in _linear_weights(contents):
        role = contents.graph.roles[name]
        if role.kind == "router" or expert_place(name):
            continue  # not a linear module there
        group = None if targets.ignores([role.module], "Linear") else targets.group_of([role.module], "Linear")
        if (found := group.scheme() if group else None) != stored.get(name):
            built, held = (each.label if each else "float" for each in (found, stored.get(name)))
            yield f"it would build its module {role.module} for {built}, but {name} is {held}"


def _linear_weights(contents: Contents) -> list[str]:
    floats = (name for name, tensor in contents.kept.items() if name.endswith(".weight") and len(tensor.shape) == 2)
    names = (*(layer.name for layer in contents.layers), *(name for name in floats if name not in contents.embeddings))
    return [name for name in names if contents.graph.roles[name].kind in _LINEAR]
