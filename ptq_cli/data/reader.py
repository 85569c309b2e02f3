"""What a model needs in order to read data: its tokenizer or other processor, its limits and its classes."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.user_code import blaming
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.data.samples import Sample
from ptq_cli.models.architecture import from_folder, quietly, text_config, whole_model
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import weights_of

_DEFAULT_SEQ_LEN = 1024
_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")


@dataclass
class Reader:
    model: nn.Module
    folder: Path
    trusts_remote: bool
    source: Checkpoint | None = None
    """The checkpoint of a `model` that is streamed."""
    captioned: dict[str, Sample] = field(default_factory=dict)
    """The samples whose pictures it has captioned, by their hashes before that."""

    @property
    def config(self) -> Any:
        return self.model.config if isinstance(self.model, transformers.PreTrainedModel) else None

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @property
    def is_language_model(self) -> bool:
        """Whether its logits predict the next token."""
        return isinstance(self.model, transformers.PreTrainedModel) and self.model.can_generate()

    @property
    def is_causal(self) -> bool:
        return self.is_language_model and not self.is_encoder_decoder

    @property
    def is_tagger(self) -> bool:
        return type(self.model).__name__.endswith("ForTokenClassification")

    @property
    def is_reranker(self) -> bool:
        """Whether it gives a text, or a pair of them, one score."""
        return type(self.model).__name__.endswith("ForSequenceClassification") and self.config.num_labels == 1

    @property
    def decoder_start(self) -> int:
        return getattr(self.config, "decoder_start_token_id", None) or getattr(self.config, "pad_token_id", None) or 0

    @property
    def text_config(self) -> Any:
        return text_config(self.config) if self.config else None

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in _TOKENIZER_FILES)

    @property
    def has_processor(self) -> bool:
        return any(self.folder.glob("*processor_config.json"))

    @property
    def main_input(self) -> str:
        return getattr(self.model, "main_input_name", "input_ids")

    @property
    def reads_audio(self) -> bool:
        return self.main_input in ("input_features", "input_values")

    @property
    def picture_tokens(self) -> tuple[int, ...]:
        """The ids that hold a picture's place in a text."""
        found = (getattr(self.config, key, None) for key in ("image_token_id", "image_token_index"))
        return tuple({each for each in found if isinstance(each, int)})

    @property
    def sees(self) -> bool:
        """Whether it is a chat model that reads pictures."""
        return self.is_causal and self.has_processor and bool(self.picture_tokens)

    @cached_property
    def processor(self) -> Any:
        kind: Any = transformers.PROCESSOR_MAPPING.get(type(self.config), None)
        if kind is None or "video_processor" not in kind.get_attributes():
            return from_folder(transformers.AutoProcessor, "processor", self.folder, self.trusts_remote)
        # Its part for video would need torchvision, so it is built without that, and without the check for it.
        parts = {name: None if "video" in name else getattr(self, name) for name in kind.get_attributes()}
        with blaming(f"Reading the processor in {self.folder}"), quietly():
            stated, known = kind.get_processor_dict(self.folder)[0], inspect.signature(kind).parameters
            processor = kind.__new__(kind)
            processor.check_argument_for_proper_class = lambda *_: None
            processor.__init__(**{key: each for key, each in stated.items() if key in known} | parts)
        del processor.check_argument_for_proper_class
        return processor

    @cached_property
    def feature_extractor(self) -> Any:
        return from_folder(transformers.AutoFeatureExtractor, "feature extractor", self.folder, self.trusts_remote)

    @cached_property
    def transcriber(self) -> Any:
        """The tokenizer of a speech model's outputs."""
        return from_folder(transformers.AutoTokenizer, "tokenizer", self.folder, self.trusts_remote)

    @cached_property
    def tokenizer(self) -> Any:
        if self.main_input != "input_ids":
            kind = "a folder of audio" if self.reads_audio else "images"
            raise InputError(f"The model reads {self.main_input}, not text. Give {kind}, or a file of tensors.")
        if not self.has_tokenizer:
            raise InputError("The model has no tokenizer, so it cannot read text. Give images, or a file of tensors.")
        return from_folder(transformers.AutoTokenizer, "tokenizer", self.folder, self.trusts_remote)

    @cached_property
    def processor_template(self) -> str | None:
        """The chat template of a model that has a processor, which need not be its tokenizer's."""
        if not self.has_processor:
            return None
        # Not the processor itself, which may need libraries for images and video.
        with blaming(f"Reading the processor in {self.folder}"), quietly():
            found = transformers.ProcessorMixin.get_processor_dict(self.folder)[0].get("chat_template")
        return found.get("default") if isinstance(found, dict) else found

    @property
    def chat_template(self) -> Any:
        return self.processor_template or self.tokenizer.chat_template

    def whole_model(self) -> Any:
        """The model with all its weights, ready to generate."""
        if self.source is None:
            return from_folder(type(self.model), "model", self.folder, self.trusts_remote, dtype=torch.float32)
        code = ModelCode(trusts_remote=self.trusts_remote)
        model: Any = whole_model(self.source, code, weights_of(self.source).state(), torch.float32)
        if (self.folder / "generation_config.json").exists():
            with blaming(f"Reading the generation config in {self.folder}"), quietly():
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.folder)
        return model

    @cached_property
    def image_processor(self) -> Any:
        if not self.has_processor:
            raise InputError(
                "The model has no image processor, so it cannot read images. Give text, or a file of tensors."
            )
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return from_folder(AutoImageProcessor, "image processor", self.folder, self.trusts_remote)

    def seq_len(self, wanted: int | None) -> int:
        """The tokens in a sample: `wanted`, or the default, within the model's limit."""
        limits = (getattr(self.text_config, key, None) or 0 for key in _LIMIT_KEYS)
        limit: int | None = next((each for each in limits if each > 0), None)  # XLNet's -1 means none
        # RoBERTa and its kin count positions from past the padding index.
        embeddings = getattr(getattr(self.model, "base_model", None), "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        if limit and padding is not None:
            limit -= padding + 1
        if wanted and limit and wanted > limit:
            raise InputError(f"A sequence length of {wanted} is beyond the model's {limit}. Lower --seq-len.")
        return wanted or min(_DEFAULT_SEQ_LEN, limit or _DEFAULT_SEQ_LEN)

    def notes_on_labels(self, labels: Iterable[object]) -> list[str]:
        unknown = [each for each in labels if each is not None and self.class_of(each) is None]
        if not unknown or self.is_language_model:
            return []
        own = listing(map(repr, (getattr(self.config, "id2label", None) or {}).values()), 6)
        named = f"such as {listing(dict.fromkeys(map(repr, unknown)))}, is no class"
        return [
            f"Accuracy leaves out {len(unknown)} samples whose label, {named}." + f" The model's are {own}." * bool(own)
        ]

    def label_of(self, label: object) -> torch.Tensor:
        """A sample's label, which is -1 if it is no class."""
        return torch.tensor(-1 if (index := self.class_of(label)) is None else index)

    def class_of(self, label: object) -> int | None:
        """The index of a class that is given by its name or its number."""
        names = getattr(self.config, "id2label", None) or {}
        text = str(int(label) if isinstance(label, bool) else label).strip().lower()
        number = re.fullmatch(r"(\d{1,9})(\.0*)?", text)
        if number and (not names or int(number[1]) < len(names)):
            return int(number[1])
        return next((index for index, name in names.items() if str(name).lower() == text), None)
