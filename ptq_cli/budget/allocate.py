"""From a recipe with a budget to an ordinary one, whose rules name each layer's scheme."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import format_size
from ptq_cli.budget.losses import predicted_losses
from ptq_cli.budget.options import Option, options_for
from ptq_cli.budget.solve import cheapest_choice
from ptq_cli.calibration.sensitivity import Sensitivity
from ptq_cli.checkpoint.checkpoint import MANIFEST, Checkpoint
from ptq_cli.checkpoint.shards import files_bytes
from ptq_cli.formats.schemes import named_scheme
from ptq_cli.kernel.cpu import best_cpu_backend
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import expert_place, module_of
from ptq_cli.plan.make import make_draft, make_plan
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.plan.rules import Rules
from ptq_cli.recipe.model import BudgetKeys, Recipe
from ptq_cli.release.figures import figure
from ptq_cli.release.manifest import BudgetRecord

_CLOSE_ENOUGH = 0.98
_PRICES_OF_A_BIT = np.geomspace(1e3, 1e-20, 1000)


@dataclass(frozen=True)
class Allocation:
    recipe: Recipe
    record: BudgetRecord
    notes: list[str]


@dataclass(frozen=True)
class Allocator:
    """Chooses each layer's scheme."""

    source: Checkpoint
    code: ModelCode
    shard_bytes: int
    budget: BudgetKeys
    keys: dict[str, Any]
    """The rest of the recipe."""
    draft: Plan
    menus: list[list[Option]]
    ruled: list[Layer]
    dropped: dict[str, str]
    mix: str | None = None

    @classmethod
    def of(
        cls,
        source: Checkpoint,
        requested: Recipe,
        code: ModelCode,
        shard_bytes: int,
        target: Rules,
        mix: str | None = None,
    ) -> "Allocator":
        """Refuses a budget that cannot be met, before any slow step. It may be the size of a `mix`."""
        budget = requested.budget or BudgetKeys()
        if (budget.bits_per_weight is None) == (budget.fit is None) and not requested.searches_size:
            raise InputError("A budget is either --bits-per-weight or --fit. Give exactly one of them.")
        if requested.scheme:
            raise InputError("A budget chooses the schemes. Remove the scheme, or list the choices in budget.schemes.")
        if unsettled := [rule.match for rule in requested.rules if not rule.scheme]:
            raise InputError(f"A budget leaves a rule's layers alone, so give {unsettled[0]!r} a scheme.")
        keys = {key: value for key, value in requested.given().items() if key != "budget"}
        # Rules replace the recipe's own scheme everywhere, but its other keys have to suit it.
        if target.draft_scheme:
            keys["scheme"] = target.draft_scheme
        elif integers := [name for name in budget.schemes if named_scheme(name).is_weight_only_integer]:
            keys["scheme"] = max(integers, key=lambda name: named_scheme(name).element.bits)
        draft = make_draft(source, Recipe(**keys), code, target)
        menus, ruled = options_for(draft, requested, budget)
        if not menus:
            raise InputError("The recipe's rules match every layer, so the budget has nothing to choose. Remove some.")
        allocator = cls(source, code, shard_bytes, budget, keys, draft, menus, ruled, draft.equal_ties(), mix=mix)
        if (least := allocator._least) > allocator._limit and not requested.searches_size:
            smallest = f"the smallest size that this recipe can reach, {allocator._worded(least)}"
            if mix:
                raise InputError(f"{mix}'s size is below {smallest}. Ignore or widen fewer layers, or give --fit.")
            raise InputError(f"The budget is below {smallest}. {target.budget_advice(draft)}")
        return allocator

    def at(self, bits_per_weight: float) -> "Allocator":
        return replace(self, budget=self.budget.model_copy(update={"bits_per_weight": bits_per_weight}))

    def losses(self, measured: Mapping[str, Sensitivity], threads: int, progress: Progress) -> list[np.ndarray]:
        """What each option of each menu is predicted to lose."""
        return predicted_losses(self.menus, measured, best_cpu_backend(1, lambda _: None), threads, progress)

    def plan_of(self, chosen: Allocation) -> Plan:
        plan = make_plan(self.source, chosen.recipe, self.code, self.draft.target)
        return replace(plan, budget=chosen.record.model_dump(mode="json"), notes=chosen.notes + plan.notes)

    @property
    def _weights(self) -> int:
        return sum(layer.tensor.size for layer in self.draft.layers)

    @property
    def _limit(self) -> int:
        return 8 * (self.budget.fit or 0) or math.floor((self.budget.bits_per_weight or 0) * self._weights)

    @cached_property
    def _least(self) -> int:
        return self._size([menu[0] for menu in self.menus])

    def allocate(self, losses: list[np.ndarray], measured: Mapping[str, Sensitivity]) -> Allocation:
        menus, budget = self.menus, self.budget
        sizes = [np.array([option.bits for option in menu]) for menu in menus]
        least = sum(int(size[0]) for size in sizes)
        room = self._limit - self._least + least
        while True:
            picks = cheapest_choice(sizes, losses, room) if room >= least else [0] * len(menus)
            chosen = [menu[pick] for menu, pick in zip(menus, picks, strict=True)]
            # The files' headers grow a little with the choice.
            if (excess := (size := self._size(chosen)) - self._limit) <= 0:
                break
            room = min(room, sum(option.bits for option in chosen)) - excess
        record = BudgetRecord(
            bits_per_weight=budget.bits_per_weight,
            fit=budget.fit,
            basis="calibration" if measured else "weights",
            shares=shares_of([*self.ruled, *(layer for option in chosen for layer in option.layers)]),
            **{key: value for key, value in {"max_kl": budget.max_kl, "mix": self.mix}.items() if value},
        )
        notes = []
        if not measured:
            notes.append("Schemes were chosen by weight error alone. --calib measures what each layer costs.")
        elif unreached := [each.name for each in self.draft.calibrated_layers if not measured[each.name].rows.any()]:
            notes.append(f"The data did not reach {listing(unreached)}, so the budget took them for typical layers.")
        if size < _CLOSE_ENOUGH * self._limit:
            notes.append(f"The result takes only {self._worded(size)}: no larger choice both fits and loses less.")
        return Allocation(self._recipe(chosen), record, notes)

    def curve(self, losses: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Rising bits per weight, from the least to the most that gain anything, and the loss predicted for each."""
        prices = _PRICES_OF_A_BIT[:, None]
        total = np.zeros(len(prices))
        bits = total + sum(layer.layout.bits for layer in self.ruled)
        for menu, loss in zip(self.menus, losses, strict=True):
            sizes = np.array([option.bits for option in menu])
            picks = (loss + prices * sizes).argmin(axis=1)
            bits, total = bits + sizes[picks], total + loss[picks]
        return bits / self._weights, total

    def _recipe(self, chosen: list[Option]) -> Recipe:
        return Recipe(**self.keys | {"rules": [*rules_for(chosen), *self.keys.get("rules", ())]})

    def _size(self, chosen: list[Option]) -> int:
        """The size in bits under `chosen`: of the files for --fit, and otherwise of the quantized layers."""
        plan = make_plan(self.source, self._recipe(chosen), self.code, self.draft.target)
        if self.budget.fit:
            return 8 * (
                plan.target.file_bytes(plan) or files_bytes(plan.slots(self.dropped), self.shard_bytes, MANIFEST)
            )
        return sum(layer.layout.bits for layer in plan.layers)

    def _worded(self, bits: int) -> str:
        if self.budget.fit:
            return f"{format_size(bits // 8)} ({bits // 8} bytes)"
        return f"{math.ceil(1000 * bits / self._weights) / 1000:g} bits per weight"


def shares_of(layers: list[Layer]) -> dict[str, float]:
    weights: Counter[str] = Counter()
    for layer in layers:
        weights[layer.scheme.label] += layer.tensor.size
    return {label: figure(count / weights.total()) for label, count in sorted(weights.items())}


def rules_for(chosen: list[Option]) -> list[dict[str, Any]]:
    """The recipe rules that select `chosen`. Layers whose names differ only in their block's number share one."""
    blocks: dict[tuple[tuple[tuple[str, Any], ...], str, str], list[str]] = {}
    for option in chosen:
        keys = tuple(option.keys.items())
        if len({place.layer for layer in option.layers if (place := expert_place(layer.name))}) > 1:
            blocks[keys, r"(.*\.)?experts\.", r"\.\w+"] = [r"\d+"]
            continue
        parents: dict[str, dict[str, None]] = {}
        for layer in option.layers:
            parent, dot, leaf = module_of(layer.name).rpartition(".")
            if place := expert_place(layer.name):  # an option has all of a layer's experts
                parents.setdefault(f"{place.layer}.", {})[rf"\d+\.{re.escape(leaf)}"] = None
            else:
                parents.setdefault(parent + dot, {})[re.escape(leaf)] = None
        for parent, leaves in parents.items():
            before, number, after = (*re.split(r"(?<![^.])(\d+)(?=\.)", parent, maxsplit=1), "", "")[:3]
            blocks.setdefault((keys, re.escape(before), re.escape(after) + _any_of(list(leaves))), []).append(number)
    ordered = sorted(blocks.items(), key=lambda item: str(item[0]))
    return [{"match": f"re:{head}{_any_of(numbers)}{tail}", **dict(keys)} for (keys, head, tail), numbers in ordered]


def _any_of(choices: list[str]) -> str:
    return choices[0] if len(choices) == 1 else f"({'|'.join(choices)})"
