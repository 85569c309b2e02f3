"""A model card for the Hub: what ptq did and measured, above the source's own text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Self

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import reading, replace_file
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import format_size
from ptq_cli.base.text import decoded, printable
from ptq_cli.base.version import __version__
from ptq_cli.checkpoint import hub
from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG, Checkpoint
from ptq_cli.checkpoint.companions import CARD, origin_of
from ptq_cli.release.destination import CARD_MARK, card_beside, is_ptq_card
from ptq_cli.release.manifest import Manifest
from ptq_cli.release.reader import Release
from ptq_cli.report import formats
from ptq_cli.report.documents import release_document
from ptq_cli.report.front_matter import FrontMatter

# These describe the source's scores and ancestry, which are not the result's.
_NOT_INHERITED = ("model-index", "base_model", "base_model_relation", "new_version")
# These tell the Hub of weights that are left behind.
_FORMAT_TAGS = ("onnx", "transformers.js", "openvino", "gguf", "mlx", "tf", "jax", "compressed-tensors", "peft", "lora")
_MAY_BE_PATHS = ("base_model", "tags", "datasets", "model_name")
_LOCAL_PATH = re.compile(r"(base_model:(?:\w\w+:)?)?(?P<path>(~|\.\.?|[A-Za-z]:|\\)?[/\\].*\w.*)")
_SOURCES_PART = re.compile(r"\n\n---\n\n(# The card of .*)", re.S)


class HubFormat(NamedTuple):
    """What a card's metadata says of an artifact's format."""

    tag: str | None
    loaders: tuple[str, ...] | None = ()
    """The source's `library_name` stays if it is one of these, or with None any."""
    library: str | None = None
    """The one to name in its place."""


class Use(NamedTuple):
    """One way of loading a model."""

    title: str
    language: str
    lines: list[str]

    def markdown(self) -> str:
        text = "\n".join(map(printable, self.lines))
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{self.title}:\n\n{fence}{self.language}\n{text}\n{fence}"


@dataclass(frozen=True)
class Card:
    title: str | None
    """As Markdown. None takes the output's name."""
    base_model: str | None
    metadata: FrontMatter
    appendix: str
    """The source's text under a heading, or nothing."""
    is_merged: bool = False
    """Whether the source is an adapter on its base."""

    @classmethod
    def of(cls, source: Checkpoint, given: str, base_model: str | None, name: str | None, progress: Progress) -> Self:
        """Reads the card of the source that the user has `given`. Raises InputError if it is malformed."""
        if base_model is not None and ("@" in base_model or not hub.is_model_id(base_model)):
            raise InputError(f"--base-model takes an id on the Hub, such as owner/name, and not {base_model!r}.")
        metadata, text = _read(source)
        is_merged = ADAPTER_CONFIG in source.files
        base_model = base_model or hub.id_of(str(source.weight_files[0]) if is_merged else given)
        if base_model is None:
            origin = "adapter's base" if is_merged else "source"
            progress.warn(
                f"The card has no base_model, since the {origin} is not from the Hub. --base-model names one."
            )
        if not metadata.values("license"):
            progress.warn(
                "The source's card states no licence, so neither does the new one. Add it before you publish."
            )
        whose = "the base model" if _has_bases_card(source) else "the adapter" if is_merged else source.name
        return cls(name and formats.escaped(name), base_model, metadata, _appendix(whose, text), is_merged)

    @classmethod
    def for_export(cls, release: Release, name: str | None) -> Self | None:
        """The card that an export needs in place of the release's, or None if that is the source's and still holds."""
        checkpoint, title = release.checkpoint, name and formats.escaped(name)
        if not (is_ours := _is_ours(checkpoint)) and not is_misleading(checkpoint):
            return None
        metadata, text = _read(checkpoint)
        if not is_ours:
            return cls(title, None, metadata, _appendix(release.manifest.source.name, text))
        heading, theirs = re.match(r"\s*# (.+)", text), _SOURCES_PART.search(text)
        base_model = next(filter(hub.is_model_id, metadata.values("base_model")), None)
        return cls(title or (heading and heading[1]), base_model, metadata, theirs[1].strip("\n") if theirs else "")

    def write(self, release: Path, name: str, manifest: Manifest, uses: list[Use]) -> None:
        """Writes the card of a staged folder or file that will be called `name`."""
        form = HubFormat(manifest.layout, None if manifest.layout == "compressed-tensors" else ())
        self._write(release, name, manifest, form, self._rows(manifest), uses)

    def write_exported(
        self, export: Path, name: str, manifest: Manifest, form: HubFormat, title: str, nbytes: int, uses: list[Use]
    ) -> None:
        """Writes the card of a staged export, whose weights take `nbytes`, of the release that has `manifest`."""
        rows = {"Format": f"Exported to {title}"} | self._rows(manifest) | {"Size": format_size(nbytes)}
        if not (manifest.quality and title.casefold() in str(manifest.quality.runtime).casefold()):
            rows = {key.replace("Quality", "Quality before the export"): text for key, text in rows.items()}
        self._write(export, name, manifest, form, rows, uses)

    def _write(
        self, place: Path, name: str, manifest: Manifest, form: HubFormat, rows: dict[str, str], uses: list[Use]
    ) -> None:
        body = [formats.table(("", ""), list(rows.items()))]
        body += ["## Caveats", "\n".join(f"- {formats.escaped(x)}" for x in manifest.notes)] if manifest.notes else []
        card = replace(self, is_merged=ADAPTER_CONFIG in manifest.source.files)
        text = card._text(name, manifest.source.name, manifest.ptq_version, form, body, uses)
        replace_file(place / CARD if place.is_dir() else card_beside(place), text)

    def of_ladder(
        self, name: str, form: HubFormat, facts: dict[str, str | None], sections: list[str], uses: list[Use]
    ) -> bytes:
        """The card for several sizes of the model called `name`."""
        rows = [(title, text) for title, text in (facts | {"Licence": self._licence}).items() if text]
        return self._text(
            name, name, __version__, form, [*filter(None, [formats.table(("", ""), rows)]), *sections], uses
        )

    def _text(self, name: str, source: str, version: str, form: HubFormat, body: list[str], uses: list[Use]) -> bytes:
        metadata = self._metadata(form, "finetune" if self.is_merged else "quantized")
        source = formats.escaped(self.base_model or source)
        source = f"[{source}](https://huggingface.co/{self.base_model})" if self.base_model else source
        if self.is_merged:
            source = f"a fine-tune{f' of {source}' if self.base_model else ''}, with its adapter merged"
        parts = [
            f"---\n{metadata.text()}---",
            f"# {self.title or formats.escaped(name)}",
            f"This is {source}{CARD_MARK}{formats.escaped(version)}.",
            *body,
            *(["## Use", *map(Use.markdown, uses)] if uses else []),
            *(["---", self.appendix] if self.appendix else []),
        ]
        return "\n\n".join(parts).encode() + b"\n"

    @property
    def _licence(self) -> str:
        licence = ", ".join(self.metadata.values("license_name") or self.metadata.values("license"))
        return licence and f"{licence}, as the source's"

    def _metadata(self, form: HubFormat, relation: str) -> FrontMatter:
        metadata = self.metadata.without(*_NOT_INHERITED)
        metadata = metadata.filtered("tags", lambda tag: tag not in _FORMAT_TAGS and not tag.startswith("base_model:"))
        metadata = metadata.extended("tags", ["quantized", "ptq", *filter(None, [form.tag])])
        libraries = set(metadata.values("library_name")) - {"peft"}
        is_loaded_alike = form.loaders is None or libraries <= set(form.loaders)
        metadata = metadata if libraries and is_loaded_alike else metadata.without("library_name")
        metadata = metadata.with_value("library_name", form.library) if form.library else metadata
        metadata = metadata.with_value("base_model", self.base_model) if self.base_model else metadata
        return metadata.with_value("base_model_relation", relation)

    def _rows(self, manifest: Manifest) -> dict[str, str]:
        document = release_document(manifest, None)
        rows = {
            "Scheme": formats.schemes_line(document),
            "Method": document["recipe"]["method"],
            "Size": formats.totals_line(document["summary"]),
            "Calibration": manifest.calibration and formats.data_line(document["calibration"]).removeprefix("Data: "),
            "Quality": manifest.quality and formats.quality_line(document["quality"]),
            "Licence": self._licence,
        }
        return {title: str(text) for title, text in rows.items() if text}


def checked_name(name: str | None) -> str | None:
    if name is not None and not (
        name.strip() and name.isprintable() and len(name) < 128 and not {"/", "\\"} & set(name)
    ):
        raise InputError(f"--name takes a short name with no slash, such as My-Model-8B, and not {name!r}.")
    return name


def is_misleading(source: Checkpoint) -> bool:
    """Whether a copy of the source's card would name a local path, or describe an adapter, its base or a release."""
    try:
        metadata, _ = FrontMatter.split(_text(source), source.folder / CARD)
    except InputError:
        return False
    is_adapters = "peft" in metadata.values("library_name")
    return is_adapters or any(_local_paths(metadata)) or _has_bases_card(source) or _is_ours(source)


def _has_bases_card(source: Checkpoint) -> bool:
    if ADAPTER_CONFIG not in source.files or not (source.folder / CARD).is_file():
        return False
    return not (source.files[ADAPTER_CONFIG].parent / CARD).is_file()


def _is_ours(checkpoint: Checkpoint) -> bool:
    return checkpoint.owns_folder and is_ptq_card(checkpoint.folder / CARD)


def _text(source: Checkpoint) -> str:
    with reading(path := source.folder / CARD):
        return decoded(path.read_bytes(), origin_of(source, CARD)) if source.owns_folder and path.is_file() else ""


def _read(source: Checkpoint) -> tuple[FrontMatter, str]:
    """The metadata and the text of a folder's card. A local path leaves the first, and is cut short in the second."""
    metadata, text = FrontMatter.split(_text(source), origin_of(source, CARD))
    for path in sorted(set(_local_paths(metadata)), key=len, reverse=True):
        # Trainers link to a local path as if it were on the Hub.
        text = re.sub(rf"\[([^][]*)\]\(https://huggingface\.co/(?:datasets/)?{re.escape(path)}/?\)", r"\1", text)
        text = re.sub(rf"(?<![\w./]){re.escape(path)}", PureWindowsPath(path).name, text)
    for key in _MAY_BE_PATHS:
        metadata = metadata.filtered(key, lambda value: not _LOCAL_PATH.fullmatch(value))
    return metadata, text


def _local_paths(metadata: FrontMatter) -> Iterator[str]:
    values = (value for key in _MAY_BE_PATHS for value in metadata.values(key))
    return (found["path"] for value in values if (found := _LOCAL_PATH.fullmatch(value)))


def _appendix(whose: str, text: str) -> str:
    return f"# The card of {formats.escaped(whose)}\n\n{text.strip(chr(10))}" if text.strip() else ""
