"""The lines of Python that load a release for use. `ptq quantize` prints them, and `verify --run` runs them."""

import re
from pathlib import Path

from ptq_cli.checkpoint.checkpoint import CONFIG, read_json_object
from ptq_cli.models.usage import architecture_of, encoder_class, starts_with_forward

_AUTO_CLASSES = {
    "ForCausalLM|(?<!With)LMHeadModel": "AutoModelForCausalLM",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForImageClassification": "AutoModelForImageClassification",
}


def loading_lines(folder: Path, shown_as: str, *, trusts_remote: bool, uses_encoder: bool = True) -> list[str]:
    """Statements that leave the release in `folder` in the variable `model`. They name it by the path `shown_as`."""
    config = read_json_object(folder / CONFIG)
    section, architecture = config.get("quantization_config", {}), architecture_of(config) or ""
    is_refused = section.get("format") == "ptq" or section.get("quantization_status", "compressed") != "compressed"
    if is_refused or not architecture.isidentifier():
        return ["import ptq_cli", f"model = ptq_cli.load({shown_as!r}{'' if architecture else ', your_module'})"]
    loader = next((auto for end, auto in _AUTO_CLASSES.items() if re.search(f"({end})$", architecture)), architecture)
    arguments = [repr(shown_as)]
    if trusts_remote and isinstance(shipped := config.get("auto_map"), dict):
        named = (auto for auto, reference in shipped.items() if str(reference).endswith(f".{architecture}"))
        loader = next(filter(str.isidentifier, named), loader)
        arguments.append("trust_remote_code=True")
    # transformers decodes the microscaled formats to bfloat16 only.
    needs_bf16 = re.search("'(nvfp4|mxfp4|mxfp8)-", str(section)) is not None
    if uses_encoder and (encoder := encoder_class(folder)):
        arguments += ['model_kwargs={"dtype": "bfloat16"}'] if needs_bf16 else []
        call, inner = f"sentence_transformers.{encoder}", "model.transformers_model"
    else:
        arguments += ['dtype="bfloat16"'] if needs_bf16 else []
        call, inner = f"transformers.{loader}.from_pretrained", "model"
    package, loading = call.partition(".")[0], f"model = {call}({', '.join(arguments)})"
    if not section or section.get("dequantize") or starts_with_forward(config, folder):
        return [f"import {package}", loading]
    return [
        f"import compressed_tensors.offload, {package}",
        loading,
        f"{inner}.hf_quantizer.compressor.decompress_model({inner})",
        # Unpacking wraps each module in a way that turns an encoder's outputs into a plain dict.
        f"compressed_tensors.offload.remove_dispatch({inner})",
    ]
