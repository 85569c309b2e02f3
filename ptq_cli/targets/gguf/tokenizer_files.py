"""A folder's tokenizer as its files state it. Only one that has no tokenizer.json needs transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ptq_cli.base.errors import InputError, message_of
from ptq_cli.base.files import reading
from ptq_cli.checkpoint.checkpoint import read_json_object

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_WHAT_WORKS = (
    "GGUF holds SentencePiece BPE with byte fallback, and byte-level BPE that splits as a model that llama.cpp knows, "
    "such as Llama 3. For another, give llama.cpp's own conversion as --gguf-template."
)


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: Tokenizer
    special_tokens: dict[str, str]
    """By their roles, such as eos_token."""
    templates: dict[str, str]
    """The chat templates, by name."""

    def id_of(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special_tokens[role]) if role in self.special_tokens else None


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    if (folder / "tokenizer.json").exists():
        try:
            return _from_json(folder)
        except InputError:
            raise
        except Exception as error:  # the tokenizers library has no error type of its own
            raise InputError(f"Cannot load the tokenizer in {folder}: {message_of(error)}.") from error
    if not any((folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
        raise InputError(f"{folder} has no tokenizer, which a GGUF file must hold. Quantize a model with one.")
    loaded = _by_transformers(folder)
    if not hasattr(loaded, "backend_tokenizer"):
        raise refusal(folder, f"is a {type(loaded).__name__}")
    return LoadedTokenizer(loaded.backend_tokenizer, loaded.special_tokens_map, _named(loaded.chat_template))


def adds_prefix_space(folder: Path, default: bool) -> bool:
    stated = optional_json(folder / "tokenizer_config.json").get("add_prefix_space")
    return stated if isinstance(stated, bool) else default


def refusal(folder: Path, problem: str) -> InputError:
    return InputError(f"The tokenizer in {folder} {problem}. {_WHAT_WORKS}")


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _from_json(folder: Path) -> LoadedTokenizer:
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.no_padding()
    backend.no_truncation()
    config = optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= optional_json(folder / "special_tokens_map.json")
    added = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([AddedToken(**keys) for _, keys in added])
    special = {
        role: each["content"] if isinstance(each, dict) else each for role in _ROLES if (each := config.get(role))
    }
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in special.values() if text not in known])
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files |= {"default": main} if (main := folder / "chat_template.jinja").exists() else {}
    with reading(folder):
        templates = {name: path.read_text("utf-8") for name, path in files.items()}
    stated = config.get("chat_template") or optional_json(folder / "chat_template.json").get("chat_template")
    return LoadedTokenizer(backend, special, templates or _named(stated))


def _named(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def _by_transformers(folder: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
    from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

    from ptq_cli.models.architecture import from_folder

    loaded = from_folder(AutoTokenizer, "tokenizer", folder, trusts_remote=False)
    if type(loaded) is not PreTrainedTokenizerFast:
        return loaded
    try:
        model = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    except (FileNotFoundError, DecodeError):  # there is none, or it is not SentencePiece's
        return loaded
    # For Mistral, transformers imitates SentencePiece with steps that llama.cpp has no name for. llama.cpp has
    # SentencePiece's BPE built in, and Llama's class reads the same file as just that.
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise refusal(folder, f"is of type {TrainerSpec.ModelType.Name(model.trainer_spec.model_type).title()}")
    if model.normalizer_spec.precompiled_charsmap or model.normalizer_spec.remove_extra_whitespaces:
        raise refusal(folder, "normalizes characters or spaces, which llama.cpp does not")
    has_prefix = adds_prefix_space(folder, model.normalizer_spec.add_dummy_prefix)
    return from_folder(LlamaTokenizer, "tokenizer", folder, trusts_remote=False, add_prefix_space=has_prefix)
