"""A target is one file with one rule, which the plan, a budget and `verify` all obey."""

import sys
from typing import Literal

import pytest

import ptq_cli
from ptq_cli import CheckError, InputError
from ptq_cli.recipe import model
from ptq_cli.targets.compressed.target import CompressedTensors


class Toy(CompressedTensors):
    name = "toy"

    def objection_to(self, layer):
        return "its MLP needs 8 bits" if ".mlp." in layer.name and layer.scheme.element.bits < 8 else None


TARGET = Toy()


@pytest.fixture(autouse=True)
def listed():
    """As if this file were targets/toy/target.py, and its name were among the recipe's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "ptq_cli.targets.toy.target", sys.modules[__name__])
        patch.setattr(model, "Target", Literal[model.Target, "toy"])
        patch.setattr(model.Recipe.model_fields["target"], "annotation", model.Target | None)
        model.Recipe.model_rebuild(force=True)
        yield
    model.Recipe.model_rebuild(force=True)


def narrowest_in_mlp(plan):
    return min(each["bits_per_weight"] for name, each in plan["tensors"].items() if ".mlp." in name)


def test_the_plan_obeys_it(tiny, planned):
    assert planned(tiny(), scheme="w8a16", target="toy")["layout"] == "compressed-tensors"
    with pytest.raises(InputError, match="--target toy cannot run this: its MLP needs 8 bits"):
        planned(tiny(), scheme="w4a16", target="toy")


def test_a_budget_obeys_it(tiny, planned):
    budget = {"bits_per_weight": 7}
    plan = planned(tiny(), budget=budget, target="toy")
    assert narrowest_in_mlp(plan) >= 8 > narrowest_in_mlp(planned(tiny(), budget=budget))
    assert plan["summary"]["bits_per_weight"] <= 7


def test_verify_obeys_it(tiny, quantized):
    assert ptq_cli.verify(quantized(tiny(), target="toy"), target="toy")["passed"]
    with pytest.raises(CheckError, match="toy cannot run this: its MLP needs 8 bits"):
        ptq_cli.verify(quantized(tiny(), scheme="w4a16"), target="toy")
