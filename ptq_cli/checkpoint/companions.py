"""A model's own files, besides its config and weights: those that runtimes read, the licence and the card.

It is an allow-list, since people keep secrets and training data beside a model. Code is parsed, and never run.
"""

import ast
import contextlib
import json
import os
import posixpath
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ptq_cli.base import limits
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    MANIFEST,
    RECIPE,
    WEIGHTS,
    Checkpoint,
    stays_inside,
)

CARD = "README.md"

# What transformers, sentence-transformers and the servers open by name. A test holds it to the first two.
_READ_BY_NAME = """
    generation_config.json decision.json decision_template.jinja open_clip_config.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    chat_template.jinja chat_template.json additional_chat_templates/*.jinja
    tokenizer.model tokenizer.model.v[0-9]* tekken.json *.tiktoken tiktoken.model
    spiece.model spm.model spm_char.model sentencepiece.model sentencepiece.bpe.model source.spm target.spm
    vocab.json vocab.txt merges.txt bpe.codes dict.txt vocab-src.json vocab-tgt.json target_vocab.json
    entity_vocab.json emoji.json byte_maps.json normalizer.json prophetnet.tokenizer
    word_pronunciation.json word_shape.json
    preprocessor_config.json processor_config.json video_preprocessor_config.json audio_tokenizer_config.json
    speaker_embeddings_path.json spk_dict.pt attention_mask.safetensors adapter.*.safetensors
    alphabet.json language_model/attrs.json language_model/unigrams.txt language_model/*.arpa language_model/*.bin
    custom_generate/generate.py custom_generate/requirements.txt
    modules.json config_sentence_transformers.json sentence_*_config.json router_config.json
    cnn_config.json lstm_config.json wordembedding_config.json whitespacetokenizer_config.json
    phrasetokenizer_config.json config_setfit.json model_head.pkl colbert_linear.pt sparse_linear.pt
""".split()  # noqa: SIM905
# By `model_type`, names that are too common to take from any folder. Without one, the config may be Mistral's.
_READ_BY_FAMILY = {
    "jev": ("head.safetensors", "readout.safetensors", "decision_config.json", "judge_config.json", "calibration.json"),
    "None": ("params.json",),
}
_READ_IN_A_MODULE = (CONFIG, WEIGHTS, INDEX, "model-*-of-*.safetensors", ADAPTER_CONFIG, "adapter_model.safetensors")
# Processors keep any further tokenizers in folders.
_TOKENIZER_FOLDER = re.compile(
    r"(qformer|alignment|decoder|protein|char|bpe|wp|question_encoder|generator|speech)_tokenizer"
)
_LICENCE = re.compile(
    r"(?i)(?!.*(key|secret|token))(\w+[ _-])*(licen[cs]e|notices?|copying|use_policy)"
    r"([ _-]\w+(\.\d+)?)*(\.(txt|md|rst|pdf|html|docx|apache|mit|model|code))?"
)
# ptq writes some of these itself. With the others, a runtime would load float weights, apply an adapter a second
# time, or take ModelOpt's word that the model is FP8.
_RESERVED = (
    *(CONFIG, MANIFEST, RECIPE, "model[.-]*safetensors", "consolidated*.safetensors", "*.safetensors.index.json"),
    *("pytorch_model*.bin*", ADAPTER_CONFIG, "adapter_model.*", "hf_quant_config.json"),
)
_TRAINING_FILES = (
    *("training_args.bin", "optimizer.pt", "optimizer.bin", "scheduler.pt", "*_results.json", "*.log"),
    *("train*.json*", "train*.csv", "train*.txt", "train*.parquet"),
)
_CLASS_KEY = re.compile(r"auto_map|impl|types?|\w+_class")
_FILE_KEY = re.compile(r"(\w+_)?(files?|file_?name|path)")
# Training scripts save their arguments in configs.
_TRAINING_WORD = re.compile(
    r"(?i)(^|[_/-])(train(ing)?|val|valid(ation)?|eval|test|dev|data(sets?)?|corpus|calib(ration)?|log(s|ging)?|output"
    r"|cache|resume|env|secrets?|credentials?|name_or_path)([_./-]|$)"
)
# The Hub's cache, DVC and git-annex name a file by its hash.
_HASH = re.compile(r"[0-9a-f]{30}")


def companion_files(checkpoint: Checkpoint) -> list[Path]:
    """The model's own files, relative to its folder, without its config and weights."""
    if not checkpoint.owns_folder:
        return []
    folder = checkpoint.folder
    names = runtime_files(folder) | _papers(folder)
    found = sorted(Path(name) for name in names if folder / name not in checkpoint.weight_files)
    for path in found:
        require_plain(checkpoint, path)
    return found


def runtime_files(folder: Path, missing: Collection[str] = ()) -> set[str]:
    """The files that loading the model reads, without its config and weights, as if the `missing` were there too."""
    search = _Search(folder, missing)
    search.add_folder(".")
    return {name for name in search.found if not is_reserved(name)}


def is_reserved(name: str) -> bool:
    """Whether a file of this name must never be copied into a result."""
    return "/" not in name and _is_among(name, _RESERVED)


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in PurePosixPath(name).parts)


def origin_of(checkpoint: Checkpoint, name: Path | str) -> Path:
    """Where the user keeps a file. An adapter's `folder` is made of links into its own folder and its base's."""
    first, *rest = Path(name).parts
    top = checkpoint.folder / first
    if checkpoint.scratch:
        with contextlib.suppress(OSError, ValueError):  # it is neither a symbolic link nor, on Windows, a junction
            top = top.readlink()
    return top.joinpath(*rest)


def require_plain(checkpoint: Checkpoint, name: Path | str) -> None:
    """Raises InputError if a link on the way to this file would publish something other than a model's file."""
    path = origin_of(checkpoint, name)
    home, target = path.parents[len(Path(name).parts) - 1].resolve(), path.resolve()
    if target == home / name or _HASH.search(target.name) or _LICENCE.fullmatch(target.name):
        return
    way = next((target.relative_to(each) for each in (home, *home.parents) if target.is_relative_to(each)), target)
    # These names are common outside models too.
    is_common = _is_among(target.name, (*_READ_IN_A_MODULE, "pytorch_model.bin", CARD, "*.py", "*.jinja"))
    is_alike = target.name == path.name and (is_common or target.is_relative_to(home))
    if not (_is_among(target.name, _READ_BY_NAME) or (is_alike and not is_hidden(way.as_posix()))):
        raise InputError(
            f"{path} leads by a link to {target}, which may be private. Replace the link with a copy if that file "
            "belongs to the model, and otherwise delete the link."
        )


def _is_among(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _papers(folder: Path) -> set[str]:
    """The card and the licence, which the card may name."""
    search = _Search(folder, ())
    names = {name for name in search.files_in(".") if name == CARD or _LICENCE.fullmatch(name)}
    link = re.search(rb"(?m)^license_link:[ '\"]*([\w./ -]*\w)['\"]?\s*$", search.read(CARD))
    return names | {name for name in search.existing(".", link[1].decode() if link else "") if not is_reserved(name)}


class _Search:
    """Follows references from file to file. Names are relative to the model's folder, and never leave it."""

    def __init__(self, folder: Path, missing: Collection[str]) -> None:
        self._folder, self._missing = folder, missing
        self._listings: dict[str, tuple[set[str], set[str]]] = {}
        self._visited: set[str] = set()
        self._settings: list[tuple[str, str, str]] = []
        """The folder, key and value of each setting that only custom code could read as a file's name."""
        self._words: set[str] = set()
        """The attributes and strings in custom code."""
        self.found: set[str] = set()

    def add_folder(self, place: str) -> None:
        """Adds the files of the model, or of a module or a tokenizer that has a folder of its own."""
        if place in self._visited or not stays_inside(place) or is_hidden(place):
            return
        self._visited.add(place)
        config = self._json(_joined(place, CONFIG))
        family = str(config.get("model_type") if isinstance(config, dict) else None)
        patterns = [
            *_READ_BY_NAME,
            *_READ_BY_FAMILY.get(family, ()),
            *((CONFIG,) if place == "." else _READ_IN_A_MODULE),
        ]
        patterns += [] if place == "." or WEIGHTS in self.files_in(place) else ["pytorch_model.bin"]
        for pattern in patterns:
            inner, leaf = posixpath.split(_joined(place, pattern))
            names = self.files_in(inner or ".")
            for name in [each for each in names if fnmatchcase(each, leaf)] if "*" in leaf else names & {leaf}:
                self._add(_joined(inner, name))
        for name in filter(_TOKENIZER_FOLDER.fullmatch, self._listing(place)[1]):
            self.add_folder(_joined(place, name))
        while named := [each for each in self._settings if each[1] in self._words]:
            self._settings = [each for each in self._settings if each not in named]
            for home, _, value in named:
                self._add_named(home, value)

    def files_in(self, place: str) -> set[str]:
        return self._listing(place)[0]

    def existing(self, place: str, reference: str) -> list[str]:
        """The file that `reference` names from `place`, if that is there, inside the folder and not hidden."""
        name = _joined(place, reference)
        if len(name) > 255 or not stays_inside(name) or is_hidden(name):
            return []
        inner, leaf = posixpath.split(name)
        return [name] if leaf in self.files_in(inner or ".") else []

    def read(self, name: str) -> bytes:
        with contextlib.suppress(OSError):  # copying it will say so
            if (path := self._folder / name).is_file() and path.stat().st_size <= limits.JSON_BYTES:
                return path.read_bytes()
        return b""

    def _listing(self, place: str) -> tuple[set[str], set[str]]:
        """The names of the files, and of the folders."""
        if place not in self._listings:
            files, folders = self._listings[place] = set(), set()
            with contextlib.suppress(OSError), os.scandir(self._folder / place) as entries:
                for entry in entries:
                    if not entry.name.startswith(".") and (os.path.isfile(entry) or os.path.isdir(entry)):  # noqa: PTH112, PTH113
                        (folders if entry.is_dir() else files).add(entry.name)
            for path in (PurePosixPath(name) for name in self._missing):
                if path.is_relative_to(place) and (parts := path.relative_to(place).parts):
                    (folders if parts[1:] else files).add(parts[0])
        return self._listings[place]

    def _json(self, name: str) -> object:
        try:
            return json.loads(self.read(name))
        except (ValueError, RecursionError):  # then no runtime gets a reference from it either
            return None

    def _add(self, name: str) -> None:
        if name in self.found:
            return
        self.found.add(name)
        place, leaf = posixpath.dirname(name) or ".", posixpath.basename(name)
        if leaf.endswith(".py"):
            self._follow_code(place, name)
        elif leaf.endswith("config.json") or leaf in ("modules.json", "speaker_embeddings_path.json"):
            self._follow_settings(place, leaf, self._json(name))

    def _add_named(self, place: str, reference: str) -> None:
        for name in self.existing(place, reference):
            if not _is_among(posixpath.basename(name), _TRAINING_FILES):
                self._add(name)

    def _add_module(self, place: str, dotted: str) -> None:
        """Adds a Python module, and the packages that it lies in."""
        for part in filter(None, dotted.split(".")):
            place = _joined(place, part)
            self._add_named(".", f"{place}.py")
            self._add_named(place, "__init__.py")

    def _follow_settings(self, place: str, file: str, content: object) -> None:
        for keys, value in _strings(content):
            key = keys[-1] if keys else ""
            if any(map(_CLASS_KEY.fullmatch, keys)) and "." in value:
                for home in {place, "."}:
                    self._add_module(home, value.rpartition("--")[2].rpartition(".")[0])
            if file == "modules.json" and key == "path":
                self.add_folder(_joined(place, value))
            elif keys[:1] == ("types",):  # a Router's modules
                self.add_folder(_joined(place, key))
            elif any(map(_TRAINING_WORD.search, (*keys, value))):
                continue
            elif _FILE_KEY.fullmatch(key) or file == "speaker_embeddings_path.json":
                self._add_named(place, value)
            elif self.existing(place, value):
                self._settings.append((place, key, value))

    def _follow_code(self, place: str, name: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.read(name))
        except (SyntaxError, ValueError, RecursionError):
            return
        # What a file does as a script, such as training, is no part of the model.
        body = [each for each in tree.body if not (isinstance(each, ast.If) and "__main__" in ast.unparse(each.test))]
        texts = set()
        for node in (node for statement in body for node in ast.walk(statement)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, stem = getattr(node, "level", 0), getattr(node, "module", None)
                for dotted in (f"{stem}.{each.name}" if stem else each.name for each in node.names):
                    if level or dotted.partition(".")[0] not in sys.stdlib_module_names:
                        self._add_module(_joined(place, "../" * (level - 1)) if level else ".", dotted)
            elif isinstance(node, ast.Attribute):
                self._words.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value)
        self._words |= texts
        for home in {place, "."}:
            # A path may be put together from a folder's name and a file's.
            inner = [_joined(home, each) for each in self._listing(home)[1] if {each, f"{each}/"} & texts]
            for text in texts:
                for start in (home, *inner):
                    self._add_named(start, text.removeprefix("/"))
            for each in (each for each in inner if "tokenizer" in posixpath.basename(each)):
                self.add_folder(each)


def _joined(place: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(place, name))


def _strings(content: object) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in a JSON value, with the keys that lead to it."""
    pending: list[tuple[tuple[str, ...], object]] = [((), content)]
    while pending:
        keys, value = pending.pop()
        if isinstance(value, str):
            yield keys, value
        elif isinstance(value, list):
            pending += [(keys, each) for each in value]
        elif isinstance(value, dict):
            pending += [
                ((*keys, key), each) for key, each in value.items() if key not in ("added_tokens_decoder", "id2label")
            ]
