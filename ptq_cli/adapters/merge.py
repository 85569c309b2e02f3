"""Applying an adapter's tensors to its base, so that the result computes what peft computes with the two."""

import copy
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from ptq_cli.adapters.config import LOAD_ADVICE, MERGE_ADVICE, AdapterConfig, NeedsPeftError
from ptq_cli.adapters.host import EMBEDDING, Parameter, find_host
from ptq_cli.adapters.views import Merged, MergedStack, WeightedSum, expert_factors
from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint, natural_order
from ptq_cli.checkpoint.header import StoredTensor

_LORA_PART = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<part>[AB]|magnitude_vector)(?:\.weight)?|(?P<other>embedding_[AB]|B\.bias))", re.S
)
_WRAPPERS = re.compile(r"\.((token_adapter\.)?base_layer|original_module|modules_to_save)\.")
_VOCABULARY_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|output_layer|predictions|final_logits_bias)(\..*)?")
_LABEL_HEAD = re.compile(r"(score|classifier(\.out_proj|\.\d+)?|classification_head\.out_proj)\.weight")


def merge(base: Checkpoint, adapter: AdapterConfig, tensors: dict[str, StoredTensor]) -> Checkpoint:
    """`base` with the tensors, config and notes of the merged model. Every one of the adapter's `tensors` is used.

    Raises NeedsPeftError for an adapter that is more than low-rank products added to the base's tensors.
    """
    if adapter.variant:
        raise NeedsPeftError(adapter.variant)
    lora, whole = _sorted_out(adapter, tensors)
    merger = _Merger(base, adapter)
    for is_copy, name, tensor in whole:
        merger.replace_tensor(name, tensor, is_copy)
    for module, parts in lora.items():
        merger.add_lora(module, parts)
    saved = f", and it replaces {listing(sorted({name for _, name, _ in whole}))}" if whole else ""
    summary = f"The {'DoRA' if adapter.use_dora else 'LoRA'} adapter is merged into {len(lora)} layers{saved}."
    return merger.result(f"{summary} Errors are measured against the merged model.")


def as_trained(base: Checkpoint, adapter: AdapterConfig, tensors: dict[str, StoredTensor]) -> Checkpoint:
    """`base` with only the adapter's head and vocabulary, so that peft can load the adapter into it."""
    merger = _Merger(base, adapter)
    for is_copy, name, tensor in _sorted_out(adapter, tensors)[1]:
        if merger.is_reshaped_by(name, tensor):
            merger.replace_tensor(name, tensor, is_copy)
    return merger.result()


def _sorted_out(
    adapter: AdapterConfig, tensors: dict[str, StoredTensor]
) -> tuple[dict[str, dict[str, StoredTensor]], list[tuple[bool, str, StoredTensor]]]:
    """Each module's LoRA tensors; and the others, with whether each is a trained copy, and its name in the model."""
    lora: dict[str, dict[str, StoredTensor]] = {}
    whole: list[tuple[bool, str, StoredTensor]] = []
    # peft runs the copies and never their originals, so those come last and first.
    for name, tensor in sorted(tensors.items(), key=lambda each: ".original_module." not in each[0]):
        inner = name.removeprefix("base_model.model.")
        if found := _LORA_PART.fullmatch(inner):
            lora.setdefault(found["module"], {})[found["part"] or found["other"]] = tensor
        else:
            is_copy = adapter.saves_a_copy(inner) and ".original_module." not in inner
            whole.append((is_copy, _WRAPPERS.sub(".", inner), tensor))
    return lora, sorted(whole, key=lambda each: each[0])


class _Merger:
    def __init__(self, base: Checkpoint, adapter: AdapterConfig) -> None:
        self._base, self._adapter = base, adapter
        self._host = host = find_host(base, adapter)
        self.config: dict[str, Any] = copy.deepcopy(base.config or {})
        self.notes: list[str] = []
        self.absorbed = {name: (base.tensors[name], f"not part of a {host.new_class}") for name in host.unused}
        self.names = {host.key_of(name): name for name in base.tensors if name not in host.unused}
        """The name under which each key is stored. A tied copy may have none."""
        self.tensors = {key: base.tensors[name] for key, name in self.names.items()}
        self._changed: set[str] = set()
        self._replaced: set[str] = set()
        self._old_vocabulary: int | None = None
        for tied, origin in host.ties.items():
            if tensor := self.tensors.get(origin) or self.tensors.get(tied):
                self.tensors = {tied: tensor, origin: tensor} | self.tensors
        if host.new_class:
            self.config["architectures"] = [host.new_class]
            left_out = f", without {listing(sorted(host.unused))}" if host.unused else ""
            self.notes.append(f"The adapter makes the model a {host.new_class}{left_out}.")

    def result(self, *notes: str) -> Checkpoint:
        self._require_complete()
        self._untie_if_changed()
        base, stored = self._base, {name: replace(self.tensors[key], name=name) for key, name in self.names.items()}
        return replace(
            base,
            tensors={name: stored[name] for name in sorted(stored, key=natural_order)},
            config=base.config and self.config,
            absorbed=base.absorbed | self.absorbed,
            notes=(*base.notes, *notes, *self.notes),
        )

    def is_reshaped_by(self, name: str, saved: StoredTensor) -> bool:
        """Whether the model has this tensor, and the base has it in another shape or not at all."""
        key = self._host.key_of(name)
        return self.tensors[key].shape != saved.shape if key in self.tensors else key in self._host.lacking

    def replace_tensor(self, name: str, saved: StoredTensor, is_copy: bool) -> None:
        """Puts `saved` in the place of `name`, and of the tensors tied to it unless peft trained a copy."""
        key = self._host.key_of(name)
        if (old := self.tensors.get(key)) is None and key not in self._host.keys:
            raise self._no_place(saved)
        if old is None and not self._host.new_class:
            raise NeedsPeftError("a tensor that transformers converts as it loads")
        if old is None:
            self.names[key] = key
        if _LABEL_HEAD.fullmatch(key) and len(saved.shape) == 2:
            self._set_labels(saved.shape[0])
        if old and old.shape != saved.shape:
            self._resize(key, old, saved)
        dtype = old.dtype if old else self._usual_dtype()
        if saved.dtype in WEIGHT_DTYPES and dtype in WEIGHT_DTYPES:
            view: StoredTensor = WeightedSum(dtype, saved.shape, key, saved.path, -1, ((1.0, saved),))
        elif old is None or old.dtype == saved.dtype:
            view = saved
        else:
            raise self._misfit(saved, old)
        origin = self._host.ties.get(key, key)
        sharers = [origin, *(tied for tied, each in self._host.ties.items() if each == origin)]
        for each in [key] if is_copy else sharers:
            self._set(each, view, saved)
            self._replaced.add(each)

    def add_lora(self, module: str, parts: dict[str, StoredTensor]) -> None:
        adapter, key = self._adapter, self._host.key_of(f"{module}.weight")
        is_embedding, first = "embedding_A" in parts, next(iter(parts.values()))
        factors = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
        if parts.keys() - {"B.bias"} != {*factors, *(["magnitude_vector"] if adapter.use_dora else [])}:
            raise InputError(
                f"{first.path} has {listing(f'lora_{part}' for part in sorted(parts))} for {module}, which is not "
                f"a whole {'DoRA' if adapter.use_dora else 'LoRA'} layer. Save the adapter again."
            )
        if adapter.target_parameters and not self._host.keys:
            raise NeedsPeftError("target_parameters")
        if parameter := self._host.parameter(module):
            self._add_to_parameter(parameter, parts)
            return
        if self._host.key_of(f"{module}.in_proj_weight") in self.tensors or ".base_layer." in f"{module}.":
            raise NeedsPeftError("layers within layers")
        if not (adapter.targets(module) or (adapter.ensure_weight_tying and key in self._host.ties)):
            raise InputError(f"{first.path} holds {first.name}, but target_modules leaves it out. Make the two agree.")
        if (weight := self.tensors.get(key)) is None:
            if key in self._host.keys:
                raise NeedsPeftError("a layer that transformers converts as it loads")
            raise self._no_place(first)
        if weight.dtype not in WEIGHT_DTYPES or len(weight.shape) < 2 or not weight.size:
            raise self._misfit(first, weight)
        lora_a, lora_b, magnitude = parts[factors[0]], parts[factors[1]], parts.get("magnitude_vector")
        is_transposed = len(weight.shape) == 2 and (is_embedding or self._host.is_transposed(key))
        outputs, *inputs = weight.shape[::-1] if is_transposed else weight.shape
        rank, ones = adapter.rank(module), (1,) * (len(inputs) - 1)
        shapes = {
            factors[0]: (rank, *inputs),
            factors[1]: (outputs, rank, *ones),
            "magnitude_vector": (1, outputs, *ones) if ones else (outputs,),
            "B.bias": (outputs,),
        }
        for part, tensor in parts.items():
            if tensor.shape != shapes[part] or tensor.dtype not in WEIGHT_DTYPES:
                raise self._misfit(tensor, weight, f" at rank {rank}")
        scaling = adapter.scaling(module)
        view = Merged(
            weight.dtype, weight.shape, key, lora_a.path, -1, weight, lora_a, lora_b, scaling, magnitude, is_transposed
        )
        self._set(key, view, *parts.values())
        if shift := parts.get("B.bias"):
            self._shift_bias(module, shift, scaling)

    def _add_to_parameter(self, parameter: Parameter, parts: dict[str, StoredTensor]) -> None:
        """Adds the update of a matrix, or of a layer's experts, to the tensors in which the base stores it."""
        if parts.keys() != {"A", "B"} or not parameter.sources or len(parameter.shape) not in (2, 3):
            raise NeedsPeftError("target_parameters")
        lora_a, lora_b, keys = parts["A"], parts["B"], [self._host.key_of(name) for name in parameter.sources]
        # A matrix may have been resized with the vocabulary.
        experts, *matrix = parameter.shape if len(parameter.shape) == 3 else (1, *self.tensors[keys[0]].shape)
        outputs, inputs = matrix[::-1] if parameter.is_transposed else matrix
        rank, scaling = self._adapter.rank(parameter.key), self._adapter.scaling(parameter.key)
        for tensor, shape in ((lora_a, (rank * experts, inputs)), (lora_b, (outputs, rank * experts))):
            if tensor.shape != shape or tensor.dtype not in WEIGHT_DTYPES:
                raise self._misfit(tensor, self.tensors[keys[0]], f" at rank {rank}")
        is_transposed = parameter.is_transposed != parameter.is_stored_transposed
        each = max(len(keys) // experts, 1)
        for index, key in enumerate(keys):
            weight, (expert, place), height = self.tensors[key], divmod(index, each), outputs // each
            is_stack, rows = len(weight.shape) == 3, range(place * height, (place + 1) * height)
            expected = (experts,) * is_stack + ((inputs, height) if is_transposed else (height, inputs))
            if weight.shape != expected or weight.dtype not in WEIGHT_DTYPES or (is_transposed and each > 1):
                raise NeedsPeftError("target_parameters")
            factors = (lora_a, lora_b) if is_stack else expert_factors(lora_a, lora_b, expert, experts, rows)
            view = (MergedStack if is_stack else Merged)(
                weight.dtype, expected, key, lora_a.path, -1, weight, *factors, scaling, None, is_transposed
            )
            self._set(key, view, lora_a, lora_b)

    def _shift_bias(self, module: str, shift: StoredTensor, scaling: float) -> None:
        key = self._host.key_of(f"{module}.bias")
        if (bias := self.tensors.get(key)) is None:
            raise InputError(
                f"{shift.path} adds a bias to {module}, which has none, so no weights equal it. {LOAD_ADVICE}"
            )
        if bias.shape != shift.shape or bias.dtype not in WEIGHT_DTYPES:
            raise self._misfit(shift, bias)
        self._set(key, WeightedSum(bias.dtype, bias.shape, key, shift.path, -1, ((1.0, bias), (scaling, shift))), shift)

    def _require_complete(self) -> None:
        if lacking := sorted(self._host.lacking - self._changed):
            raise InputError(
                f"The adapter makes {self._base.name} a {self._host.new_class}, but neither holds {listing(lacking)}. "
                "Train it with those in modules_to_save."
            )
        for key, tensor in self.tensors.items():
            is_of_old_size = self._old_vocabulary in tensor.shape and key not in self._replaced
            if is_of_old_size and (EMBEDDING.fullmatch(key) or _VOCABULARY_HEAD.fullmatch(key)):
                raise InputError(
                    f"The adapter has another vocabulary size than {self._base.name}, but does not hold {key}. "
                    "Save it with save_embedding_layers=True, or train it with that layer in modules_to_save."
                )

    def _untie_if_changed(self) -> None:
        """Unties the head where the adapter makes it differ from the embedding."""
        ties, tensors = self._host.ties, self.tensors
        touched = [pair for pair in ties.items() if self._changed.intersection(pair) and set(pair) <= tensors.keys()]
        parted = [pair for pair in touched if not tensors[pair[0]].equals(tensors[pair[1]])]
        if not parted:
            return
        names = " and ".join(parted[0])
        # There the same key also ties the two embeddings, and in T5 it scales the head's input.
        if len(set(ties.values())) < len(ties) or self.config.get("is_encoder_decoder"):
            raise InputError(
                f"The adapter makes {names} differ, and {self._base.name} cannot hold them apart. {LOAD_ADVICE}"
            )
        self.names = {key: key for pair in ties.items() for key in pair if key in tensors} | self.names
        self.config["tie_word_embeddings"] = self._text_config["tie_word_embeddings"] = False
        self.notes.append(f"The adapter makes {names} differ, so they are no longer tied.")

    @property
    def _text_config(self) -> dict[str, Any]:
        inner = self.config.get("text_config")
        return inner if isinstance(inner, dict) else self.config

    def _set(self, key: str, view: StoredTensor, *used: StoredTensor) -> None:
        self.tensors[key] = view
        self._changed.add(key)
        for tensor in used:
            # Only an adapter that peft did not save can use one of the base's own names.
            label = f"base_model.model.{tensor.name.removeprefix('base_model.model.')}"
            self.absorbed[label] = (tensor, "part of the adapter, merged")

    def _resize(self, key: str, old: StoredTensor, saved: StoredTensor) -> None:
        """Records a new number of rows in the config. Only the vocabulary and the labels may change in size."""
        if not old.shape or len(old.shape) != len(saved.shape) or old.shape[1:] != saved.shape[1:]:
            raise self._misfit(saved, old)
        if EMBEDDING.fullmatch(key) or _VOCABULARY_HEAD.fullmatch(key):
            self._old_vocabulary = old.shape[0]
            for section in (self._text_config, *([self.config] if "vocab_size" in self.config else [])):
                section["vocab_size"] = saved.shape[0]
        elif not _LABEL_HEAD.fullmatch(re.sub(r"bias$", "weight", key)):
            raise self._misfit(saved, old)

    def _set_labels(self, count: int) -> None:
        labels = self.config.get("id2label")
        if count != (len(labels) if isinstance(labels, dict) else self.config.get("num_labels", 2)):
            self.config.pop("num_labels", None)
            self.config["id2label"] = {str(index): f"LABEL_{index}" for index in range(count)}
            self.config["label2id"] = {f"LABEL_{index}": index for index in range(count)}

    def _usual_dtype(self) -> str:
        dtypes = Counter(tensor.dtype for tensor in self._base.tensors.values() if tensor.dtype in WEIGHT_DTYPES)
        return max(dtypes, key=dtypes.__getitem__, default="F32")

    def _no_place(self, tensor: StoredTensor) -> InputError:
        return InputError(
            f"{tensor.path} holds {tensor.name}, for which {self._base.name} has no layer. "
            f"Check that this is the adapter's base. Otherwise: {MERGE_ADVICE}"
        )

    def _misfit(self, tensor: StoredTensor, weight: StoredTensor, condition: str = "") -> InputError:
        return InputError(
            f"{tensor.name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, which does not fit the "
            f"{weight.dtype} {list(weight.shape)} of {weight.name}{condition}. Check the adapter's base and config."
        )
