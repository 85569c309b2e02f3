"""A language model's config.json. transformers is asked only for what the file leaves to a default."""

from functools import cached_property
from typing import Any

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint
from ptq_cli.models.code import ModelCode

# Keys of the rope that configs stated at their top level before transformers 5, by their present names.
_OLDER_ROPE_KEYS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}


class Settings:
    """`settings[key]` is the value that transformers' config has, or None. Importing transformers takes seconds."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, config = checkpoint, checkpoint.config or {}
        self.stated: dict[str, Any] = inner if isinstance(inner := config.get("text_config"), dict) else config

    def __getitem__(self, key: str) -> Any:
        value = self.stated.get(key)
        return getattr(self._config, key, None) if value is None else value

    @cached_property
    def rope(self) -> dict[str, Any]:
        """`rope_parameters`, in the form that transformers 5 gives them."""
        stated = self.stated
        rope = {new: stated[old] for old, new in _OLDER_ROPE_KEYS.items() if stated.get(old) is not None}
        rope |= stated.get("rope_parameters") or {}
        is_plain = rope.get("rope_type", rope.get("type", "default")) == "default" and not stated.get("rope_scaling")
        needed = {"rope_theta", "partial_rotary_factor"} if self["model_type"] == "gpt_neox" else {"rope_theta"}
        if is_plain and needed <= rope.keys() and not str(self["model_type"]).startswith(("gemma3", "qwen3_5")):
            return {"rope_type": "default"} | rope
        return dict(self._config.rope_parameters)

    @property
    def vision(self) -> Any:
        return self.whole.vision_config

    @property
    def _config(self) -> Any:
        return self.whole.get_text_config()

    @cached_property
    def whole(self) -> Any:
        """transformers' config of the whole model."""
        from ptq_cli.models.architecture import model_class, quietly

        try:
            with quietly():
                return model_class(self._checkpoint, ModelCode())[1]
        except InputError as error:
            raise InputError(f"Cannot use {self._checkpoint.folder / CONFIG}: {error}.") from error
