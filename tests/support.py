"""Tiny models, and transformers as the judge of what ptq wrote."""

import json
import random
import textwrap

import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import ptq_cli

# The limits in the tests were set on this revision.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
WORDS = [f"w{index}" for index in range(92)]
TOKENS = torch.arange(2, 50).reshape(2, 24)
# Settings for a decoder that calibrates in half the time.
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}

_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_WHISPER_SIDE = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
_UNUSUAL = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 96, "n_positions": 256}),
    "gpt_neox": ("GPTNeoXForCausalLM", _ENCODER | {"vocab_size": 96}),
    "falcon": (
        "FalconForCausalLM",
        {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 96},
    ),
    "roberta": ("RobertaForMaskedLM", _ENCODER | {"vocab_size": 96, "max_position_embeddings": 66, "pad_token_id": 0}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _DECODER,
            "vision_config": _ENCODER | {"image_size": 16, "patch_size": 4},
            "mm_tokens_per_image": 4,
        },
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _ENCODER | {"image_size": 16, "patch_size": 4},
        },
    ),
    "bert": ("BertForSequenceClassification", _ENCODER | {"vocab_size": 96}),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 16, "patch_size": 4}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 96}
        | {"decoder_start_token_id": 0},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {"d_model": 64, "vocab_size": 96, "num_mel_bins": 8, "max_source_positions": 12}
        | {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in _WHISPER_SIDE.items()}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2},
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        _DECODER
        | {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3}
        | {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 8},
    ),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _DECODER
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "q_lora_rank": 64, "kv_lora_rank": 32}
        | {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32},
    ),
    "granitemoe": ("GraniteMoeForCausalLM", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
}


def tiny_model(family="llama", dtype=torch.float32, **settings):
    name, defaults = _UNUSUAL.get(family, (None, _DECODER))
    if "vision_config" in settings and not name:
        name, defaults = "AutoModelForImageTextToText", {}
    config = transformers.AutoConfig.for_model(family, **defaults | settings)
    torch.manual_seed(0)
    builder = getattr(transformers, name or "AutoModelForCausalLM")
    model = getattr(builder, "from_config", builder)(config)
    return model.to(dtype).eval()


def save_tokenizer(folder):
    """Whole words w0 to w91 as the tokens 4 to 95, with one special token before each text."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "<unk>", "user", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", pad_token="<pad>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def model_inputs(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))}
    return {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})


@torch.no_grad()
def logits(model):
    return model(**model_inputs(model)).logits.float()


def load_in_transformers(folder, **options):
    """Fails where transformers would invent or drop a tensor."""
    architecture = read_json(folder / "config.json")["architectures"][0]
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def as_printed(lines):
    """The model that the lines of `ptq quantize` load, from its output or its document's `load_with`."""
    if isinstance(lines, str):
        lines = textwrap.dedent(lines.partition("Load it with:\n")[2].partition("See every")[0]).splitlines()
    variables = {}
    exec("\n".join(lines), variables)
    return variables["model"]


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def read_json(path):
    return json.loads(path.read_text())


def save_inputs(path, model):
    """The inputs of `logits`, as calibration data."""
    return save(path, model_inputs(model))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def save(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    return path


def weights_of(folder):
    return ptq_cli.load(folder, dtype=torch.float32).state_dict()


@torch.no_grad()
def mean_kl(original, model, tokens=None):
    """By default on many random tokens, which no test calibrates on."""
    tokens = torch.randint(4, 96, (256, 24), generator=torch.Generator().manual_seed(77)) if tokens is None else tokens
    p, q = (each(tokens).logits.float().log_softmax(-1) for each in (original, model))
    return float((p.exp() * (p - q)).sum(-1).mean())


def save_images(folder, count, size=32):
    folder.mkdir()
    for index in range(count):
        coarse = (randn(4, 4, 3, seed=index) * 60 + 128).clamp(0, 255).byte().numpy()
        Image.fromarray(coarse).resize((size, size)).save(folder / f"photo{index}.png")
    return folder


def save_embedder(folder, *modules):
    """A tiny BERT as sentence-transformers saves it, with those modules after it."""
    import sentence_transformers

    tiny_model("bert", initializer_range=0.1).bert.save_pretrained(base := folder.with_name(f"{folder.name}-base"))
    save_tokenizer(base)
    (base / "chat_template.jinja").unlink()
    transformer = sentence_transformers.sentence_transformer.modules.Transformer(str(base))
    sentence_transformers.SentenceTransformer(modules=[transformer, *modules], device="cpu").save(str(folder))
    return folder
