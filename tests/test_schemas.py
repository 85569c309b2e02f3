"""The published JSON Schemas, judged by the jsonschema package."""

from pathlib import Path

import jsonschema
import pytest
import yaml
from support import read_json

from ptq_cli.schemas import schemas

ROOT = Path(__file__).parents[1]
RECIPE, MANIFEST = (read_json(ROOT / "docs" / "schemas" / name) for name in schemas())


def validate(document, schema):
    """Unlike `jsonschema.validate`, it does not check the schema itself each time."""
    jsonschema.validators.validator_for(schema)(schema).validate(document)


def test_the_published_schemas_are_current():
    assert list(schemas().values()) == [RECIPE, MANIFEST], "run: python -m ptq_cli.schemas docs/schemas"
    for schema in (RECIPE, MANIFEST):
        jsonschema.validators.validator_for(schema).check_schema(schema)


@pytest.mark.parametrize("path", [*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/*.yaml")], ids=lambda p: p.name)
def test_shipped_recipes_are_valid_and_a_misspelt_one_is_not(path):
    recipe = yaml.safe_load(path.read_text())
    validate(recipe, RECIPE)
    with pytest.raises(jsonschema.ValidationError):
        validate(recipe | {"schem": "w4a16"}, RECIPE)


def test_a_manifest_is_valid_until_a_reason_goes_missing(tiny, quantized):
    manifest = read_json(quantized(tiny(), scheme="w4a16", asymmetric=True) / "ptq_manifest.json")
    validate(manifest, MANIFEST)
    validate(manifest["recipe"], RECIPE)
    del manifest["tensors"]["lm_head.weight"]["reason"]
    with pytest.raises(jsonschema.ValidationError):
        validate(manifest, MANIFEST)
