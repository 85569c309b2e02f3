"""Reading, checking and layering recipes."""

import re

import pytest
from support import randn, read_json

from ptq_cli import InputError, Recipe
from ptq_cli.recipe.files import shipped


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("schem: w4a16", "no key 'schem'. Did you mean 'scheme'"),
        ("scheme: w4a61", "Did you mean 'w4a16'"),
        ("scheme: int8", "w8a16 .* or w8a8"),
        ("method: msee", "Did you mean 'mse'"),
        ("method: mixed-4-8", "is a preset"),
        ("granularity: chanel", "Did you mean 'channel'"),
        ("group_size: 0", "group_size cannot be 0"),
        ("group_size: true", "group_size cannot be True"),
        ("scales: mse", "should be a mapping"),
        ("scales: {strategy: minimax}", "Did you mean 'minmax'"),
        ("scales: {nrom: 2}", "no key 'scales.nrom'. Did you mean 'norm'"),
        ("scales: {sigend: false}", "Did you mean 'signed'"),
        ("scales: {norm: .nan}", "scales.norm cannot be nan"),
        ("scales: {candidates: 0}", "scales.candidates cannot be 0"),
        ("rules: [{mtach: a}]", r"no key 'rules\[0\].mtach'. Did you mean 'match'"),
        ("rules: [{scheme: w4a16}]", r"'rules\[0\].match' is missing"),
        ("ignore: ['re:(']", "not a valid regex"),
        ("ignore:\n - *.down_proj", "line 2 .* Put quotes"),
        ("scheme: w4a16\nscheme: w8a16", "line 2 .* 'scheme' appears twice"),
        ("- w4a16", "must hold keys and values"),
        ("scheme: !!python/name:os.getcwd", "not valid YAML"),
        ("{scheme: nvfp4a16, group_size: 32}", "groups of 16"),
        ("{scheme: fp8-dynamic, asymmetric: true}", "cannot be asymmetric"),
        ("{granularity: channel, group_size: 32}", "group_size needs granularity 'group'"),
    ],
)
def test_a_bad_recipe_is_explained(ptq, tmp_path, tiny, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    result = ptq("quantize", tiny(), "--config", "recipe.yaml", "--json")
    assert result.code == 2
    assert re.search(message, result.json["error"]["message"])


def test_the_python_recipe_raises_our_error():
    with pytest.raises(InputError, match="Did you mean 'group_size'"):
        Recipe(groupsize=64)


@pytest.mark.parametrize("name", sorted(shipped().keys() - {"smoothquant", "awq", "gptq", "realign", "distill"}))
def test_every_data_free_method_and_preset_plans(ptq, tiny, name):
    assert ptq("quantize", tiny(), "--config", name, "--dry-run", "--json").json["summary"]["quantized_tensors"] == 14


def test_flags_override_the_recipe_which_overrides_the_method(ptq, tmp_path, tiny):
    (tmp_path / "r.yaml").write_text("{scheme: W3A16, group_size: 32, scales: {norm: 1.5}, ignore: ['*.o_proj']}")
    flags = ("--scheme", "w5a16", "--granularity", "channel", "--ignore", "*.up_proj")
    recipe = ptq("quantize", tiny(), "--config", "r.yaml", *flags, "--dry-run", "--json").json["recipe"]
    assert recipe["scales"] == {"strategy": "mse", "norm": 1.5, "candidates": 32}
    assert (recipe["scheme"], recipe["granularity"], recipe.get("group_size")) == ("w5a16", "channel", None)
    assert recipe["ignore"] == ["*.o_proj", "*.up_proj"]


def test_the_last_matching_rule_wins_and_inherits_what_makes_sense(planned):
    rules = [
        {"match": "[bc]", "scheme": "w2a16", "group_size": 16},
        {"match": "re:c|d", "scheme": "w8a16", "method": "minmax"},
        {"match": "d.weight", "scheme": "fp8-dynamic"},
    ]
    tensors = {f"{name}.weight": randn(8, 64) for name in "abcd"}
    plan = planned(tensors, scheme="w4a16", group_size=32, asymmetric=True, scales={"norm": 2}, rules=rules)
    assert [
        (record["scheme"], record["storage"]["block"][1], record["storage"]["zero_points"], record["strategy"])
        for record in plan["tensors"].values()
    ] == [
        ("w4a16", 32, "integer", "mse"),
        ("w2a16", 16, "integer", "mse"),
        ("w8a16", 32, "integer", "minmax"),
        ("fp8-dynamic", None, "none", "mse"),
    ]


def test_the_recipe_in_the_manifest_reproduces_the_run(tiny, quantized):
    first = read_json(quantized(tiny(), **Recipe.load("mixed-4-8").given()) / "ptq_manifest.json")
    assert read_json(quantized(tiny(), **first["recipe"]) / "ptq_manifest.json") == first
