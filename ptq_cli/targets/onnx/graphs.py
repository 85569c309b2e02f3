"""The graphs that a model is written as, with the file, input and output names that optimum gives them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from ptq_cli.base.errors import InputError
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Sample
from ptq_cli.models.spill import tensors_in

Inputs = dict[str, Tensor]

# The batch and the length at which a model is traced, and those at which the result is checked.
_TRACED, _CHECKED = (2, 11), (3, 17)
_AUDIO_SAMPLES_PER_STEP, _IMAGE_SIZE = 1000, 224


@dataclass(frozen=True)
class Graph:
    file: str
    run: Callable[[nn.Module, Inputs], Inputs]
    traced: Inputs
    checked: Inputs
    """Other inputs, of another batch size, and of another length where the model can take one."""

    def dynamic_axes(self) -> list[dict[int, Any]]:
        """For each input, the axes in which the two examples differ."""
        return [
            {axis: Dim.DYNAMIC for axis in range(each.ndim) if each.shape[axis] != self.checked[name].shape[axis]}
            for name, each in self.traced.items()
        ]


def graphs_of(reader: Reader, samples: list[Sample]) -> list[Graph]:
    """The graphs of the reader's model. `samples` show the inputs of one that is not transformers'."""
    if samples and reader.config is None:
        examples = [_repeated(samples, *sizes) for sizes in (_TRACED, _CHECKED)]
        return [Graph("model.onnx", _own_outputs, *examples)]
    examples = [_made_up(reader, *sizes) for sizes in (_TRACED, _CHECKED)]
    if not (reader.is_encoder_decoder and reader.is_language_model):
        return [Graph("model.onnx", _named_outputs, *examples)]
    for_decoder = [
        _decoder_inputs(reader, each, *sizes) for each, sizes in zip(examples, (_TRACED, _CHECKED), strict=True)
    ]
    return [Graph("encoder_model.onnx", _encode, *examples), Graph("decoder_model.onnx", _decode, *for_decoder)]


def embedding_graph(reader: Reader) -> Graph:
    """The graph that sentence-transformers pools: the model without any head or decoder that its config names."""
    examples = (_made_up(reader, *sizes) for sizes in (_TRACED, _CHECKED))
    traced, checked = ({name: one for name, one in each.items() if name != "position_ids"} for each in examples)
    return Graph("model.onnx", _encode if reader.is_encoder_decoder else _embed, traced, checked)


def _embed(model: Any, inputs: Inputs) -> Inputs:
    return {"last_hidden_state": model.base_model(**inputs, **_without_cache(model)).last_hidden_state}


def _without_cache(model: nn.Module) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}


def _named_outputs(model: nn.Module, inputs: Inputs) -> Inputs:
    outputs = {
        name: each for name, each in model(**inputs, **_without_cache(model)).items() if isinstance(each, Tensor)
    }
    if logits := {name: each for name, each in outputs.items() if "logits" in name or name == "pred_boxes"}:
        return logits
    # A text encoder's pooler is often untrained, and its users pool for themselves.
    return {name: each for name, each in outputs.items() if name != "pooler_output" or "input_ids" not in inputs}


def _own_outputs(model: nn.Module, inputs: Inputs) -> Inputs:
    takes_names = inputs.keys() <= inspect.signature(model.forward).parameters.keys()
    returned = model(**inputs) if takes_names else model(*inputs.values())
    if isinstance(returned, Mapping):
        return {str(name): each for name, each in returned.items() if isinstance(each, Tensor)}
    return {f"output_{index}" if index else "output": each for index, each in enumerate(tensors_in(returned))}


def _encode(model: Any, inputs: Inputs) -> Inputs:
    return {"last_hidden_state": model.get_encoder()(**inputs).last_hidden_state}


def _decode(model: nn.Module, inputs: Inputs) -> Inputs:
    mask = {"attention_mask": inputs["encoder_attention_mask"]} if "encoder_attention_mask" in inputs else {}
    encoded = (inputs["encoder_hidden_states"],)
    return {
        "logits": model(encoder_outputs=encoded, decoder_input_ids=inputs["input_ids"], use_cache=False, **mask).logits
    }


def _repeated(samples: list[Sample], batch: int, length: int) -> Inputs:
    """A batch of the samples. One of tokens has any length, and is cut to two different ones."""
    shapes = [each.shape for each in samples[0].inputs.values()]
    alike = [each.inputs for each in samples if [one.shape for one in each.inputs.values()] == shapes]
    inputs = {name: torch.stack([alike[(batch + row) % len(alike)][name] for row in range(batch)]) for name in alike[0]}
    inputs = {name: each.float() if each.is_floating_point() else each for name, each in inputs.items()}
    is_text = all(each.ndim == 2 and each.shape[1] > 2 and not each.is_floating_point() for each in inputs.values())
    return {
        name: each[:, : -1 if is_text and length == _TRACED[1] else None].contiguous() if each.ndim > 1 else each
        for name, each in inputs.items()
    }


def _tokens(reader: Reader, batch: int, length: int) -> Tensor:
    count = reader.text_config.vocab_size
    return torch.randint(count // 8, count // 2, (batch, length), generator=torch.Generator().manual_seed(batch))


def _made_up(reader: Reader, batch: int, length: int) -> Inputs:
    config, generator = reader.config, torch.Generator().manual_seed(batch)
    if config is None:
        raise InputError(
            "To trace a model from a factory, ptq needs an example of its inputs. Give --data, as for --calib."
        )
    main = getattr(reader.model, "main_input_name", None)
    parameters = inspect.signature(reader.model.forward).parameters
    if main == "input_ids" and (reader.is_language_model or "pixel_values" not in parameters):
        mask = (torch.arange(length) < length - 2 * torch.arange(batch)[:, None]).long()
        inputs = {"input_ids": _tokens(reader, batch, length), "attention_mask": mask}
        if reader.is_causal and "position_ids" in parameters:
            inputs["position_ids"] = torch.arange(length).repeat(batch, 1)
        elif "token_type_ids" in parameters and (types := getattr(config, "type_vocab_size", 0)):
            inputs["token_type_ids"] = (torch.arange(length) > length // 2).repeat(batch, 1).long() % types
        return inputs
    if main == "pixel_values":
        size = getattr(config, "image_size", None)
        # With no size of its own, it is a convolutional network that takes any.
        size = size or _IMAGE_SIZE + 32 * (length == _TRACED[1])
        coarse = torch.randn(batch, getattr(config, "num_channels", 3), 8, 8, generator=generator)
        return {main: nn.functional.interpolate(coarse, size, mode="bilinear")}
    if main == "input_values" and hasattr(config, "conv_stride"):
        return {main: torch.randn(batch, length * _AUDIO_SAMPLES_PER_STEP, generator=generator)}
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions if hasattr(config, "max_source_positions") else 20 * length
        return {main: torch.randn(batch, config.num_mel_bins, frames, generator=generator) / 2}
    raise InputError(f"ptq does not know the inputs of {type(reader.model).__name__}, so it cannot trace it for ONNX.")


def _decoder_inputs(reader: Reader, inputs: Inputs, batch: int, length: int) -> Inputs:
    mask = {"encoder_attention_mask": inputs["attention_mask"]} if "attention_mask" in inputs else {}
    with torch.no_grad():
        given = {reader.main_input: inputs[reader.main_input].to(next(reader.model.parameters()).device)}
        encoded = _encode(reader.model, given)["last_hidden_state"]
    return {"input_ids": _tokens(reader, batch, length - 4), "encoder_hidden_states": encoded} | mask
