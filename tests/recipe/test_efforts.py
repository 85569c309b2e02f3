import pytest

from ptq_cli import InputError, Recipe
from ptq_cli.recipe.merge import resolve, with_flags

DATA = {"data": "self"}


def test_more_effort_means_more_steps():
    fast, normal, best = (resolve(Recipe(effort=each, calibration=DATA)) for each in ("fast", "normal", "best"))
    assert (fast.calibration.self_written, normal.calibration.self_written) == (0, 0.5)
    assert [each.rounding.uses_end_loss for each in (fast, normal, best)] == [False, True, True]
    assert [each.method for each in (fast, normal, best)] == ["realign", "realign", "distill"]
    assert normal.given() == resolve(Recipe(calibration=DATA)).given() | {"effort": "normal"}


def test_other_keys_override_it_and_a_resolved_recipe_means_the_same():
    recipe = resolve(Recipe(effort="best", method="gptq", calibration=DATA | {"samples": 7}))
    assert (recipe.method, recipe.distillation, recipe.calibration.samples) == ("gptq", None, 7)
    assert resolve(Recipe(**recipe.given())) == recipe


@pytest.mark.parametrize(("saved", "flag"), [("fast", "best"), ("best", "fast"), ("fast", "normal")])
def test_the_flag_overrides_a_saved_recipe(saved, flag):
    recipe = with_flags(resolve(Recipe(effort=saved, calibration=DATA)), Recipe(effort=flag))
    expected = resolve(Recipe(effort=flag, calibration=DATA))
    assert resolve(recipe).model_dump() == expected.model_dump()


def test_without_data_there_is_no_best(ptq, tiny):
    assert ptq("quantize", tiny(), "--effort", "fast", "--dry-run", "--json").json["recipe"]["method"] == "mse"
    with pytest.raises(InputError, match="'best' needs data"):
        resolve(Recipe(effort="best"))
    refused = ptq("quantize", tiny(), "--effort", "bets")
    assert (refused.code, "best" in refused.err) == (2, True)
