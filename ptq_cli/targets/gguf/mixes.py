"""Planning a GGUF file by the name of one of llama.cpp's mixes, which stands for the size of its own file."""

from dataclasses import replace

from ptq_cli.base.errors import InputError
from ptq_cli.base.sizes import format_size
from ptq_cli.budget.allocate import Allocator, rules_for, shares_of
from ptq_cli.budget.options import Option
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.formats.mixes import WIDE_MIXES, file_name
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import TOKEN_TABLES
from ptq_cli.plan.make import make_draft, make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.manifest import BudgetRecord
from ptq_cli.targets.gguf.mix_types import mix_types
from ptq_cli.targets.gguf.planning import GgufRules, layout_of, require_data, ruled_layers, with_type


def plan_mix(
    source: Checkpoint, recipe: Recipe, code: ModelCode, shard_bytes: int, target: GgufRules
) -> Plan | Allocator:
    """With measurements, a budget of that size. Without, the plan with llama.cpp's own types."""
    mix = file_name(str(recipe.scheme))
    # llama.cpp multiplies by codebooks more slowly on a CPU, which is why people choose a K-quant of the same size.
    target = replace(target, offers_codebooks=mix.startswith("IQ"))
    keys = {key: value for key, value in recipe.given().items() if key != "scheme"}
    if (budget := keys.pop("budget", {})).keys() & {"fit", "bits_per_weight"}:
        raise InputError(f"{mix} already stands for a size. Give either it or a budget.")
    plain = {key: value for key, value in keys.items() if key not in ("rules", "ignore")}
    draft = make_draft(source, Recipe(**plain, scheme=target.draft_scheme), code, target)
    kinds = mix_types(mix, layout_of(draft), {each.name for each in draft.calibrated_layers}, recipe.has_importance)
    require_data(mix, kinds.values(), recipe)
    theirs = {name: with_type(draft.by_name[name], kind) for name, kind in kinds.items()}
    size = target.file_bytes(draft.with_layers((draft.by_name | theirs).values()))
    sets = ([theirs[name] for name in names] for names in target.sets_of_one_scheme(draft) if names[0] in theirs)
    rules = rules_for([Option({"scheme": layers[0].scheme.name}, layers) for layers in sets])
    ruled = Recipe(**keys | {"scheme": target.draft_scheme, "rules": [*rules, *keys.get("rules", ())]})
    plan = make_plan(source, ruled, code, draft.target)
    if theirs.keys() & plan.by_name.keys() <= ruled_layers(recipe, plan.graph):
        return plan
    # A budget cannot measure under a rule that leaves the type open.
    if budget or (recipe.has_data and all(rule.scheme for rule in recipe.rules)):
        if mix in WIDE_MIXES:
            tables = [Option({"scheme": "q8-0"}, [each]) for each in theirs.values() if each.role.kind in TOKEN_TABLES]
            keys["rules"] = [*rules_for(tables), *keys.get("rules", ())]
        within = Recipe(**keys, budget=budget | {"fit": size})
        return Allocator.of(source, within, code, shard_bytes, draft.target, mix)
    if uneven := [name for name, layer in theirs.items() if layer.shape[1] % 256]:
        plan = plan.noting(
            f"Blocks of 256 do not divide the rows of {len(uneven)} layers, which take types with blocks of 32."
        )
    if (excess := target.file_bytes(plan) - size) > 0:
        plan = plan.noting(f"The recipe's rules make the file {format_size(excess)} larger than {mix}.")
    shares = shares_of(plan.layers)
    record = BudgetRecord(bits_per_weight=None, fit=size, basis="llama.cpp", shares=shares, mix=mix)
    return replace(plan, budget=record.model_dump(mode="json"))
