"""`python -m ptq_cli.schemas FOLDER` writes the JSON Schemas of the recipe and the manifest."""

import sys
from pathlib import Path
from typing import Any

from ptq_cli.checkpoint.shards import write_json
from ptq_cli.recipe.model import RecipeKeys
from ptq_cli.release.manifest import Manifest


def schemas() -> dict[str, dict[str, Any]]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        "recipe.schema.json": dialect | RecipeKeys.model_json_schema(),
        "manifest.schema.json": dialect | Manifest.model_json_schema(),
    }


if __name__ == "__main__":
    for name, schema in schemas().items():
        write_json(Path(sys.argv[1], name), schema)
