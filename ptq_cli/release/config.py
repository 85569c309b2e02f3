"""The config.json of a release, and of what is exported from one."""

from typing import Any

from ptq_cli.checkpoint.checkpoint import config_dtype
from ptq_cli.plan.plan import Plan


def release_config(plan: Plan) -> dict[str, Any]:
    config = plain_config(plan.source.config)
    # Or transformers would take the dtype of a narrowed tensor for the model's, and round the scales to it.
    if config and not config_dtype(config) and any(map(plan.narrowed_dtype, plan.kept)):
        config["dtype"] = "float32"
    return config | {"quantization_config": plan.target.quantization_config(plan)}


def plain_config(config: dict[str, Any] | None) -> dict[str, Any]:
    """The config without quantization, and without the paths from which it and its inner configs were loaded."""
    kept = (item for item in (config or {}).items() if item[0] not in ("quantization_config", "_name_or_path"))
    return {key: plain_config(value) if isinstance(value, dict) else value for key, value in kept}
