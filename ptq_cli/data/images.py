"""A folder of images. A class may be given by each image's folder, or by its file name."""

from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor

from ptq_cli.base.errors import InputError
from ptq_cli.data.files import files_in, named_by_files
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def image_dataset(folder: Path, request: Request, reader: Reader) -> Dataset:
    if not (paths := files_in(folder, _SUFFIXES)):
        raise InputError(f"{folder} holds no images. Give a folder of images, or one file of text or tensors.")
    drawn, spare = request.draw_apart(paths)
    in_folders = all(path.parent != folder for path in drawn)
    labels = [reader.class_of(path.parent.name if in_folders else path.stem) for path in drawn]
    notes = [f"Each image's {'folder' if in_folders else 'file'} name is taken as its class."]
    if request.seed is not None or any(label is None for label in labels):
        labels, notes = [None] * len(drawn), []
    name, contents = named_by_files(folder, paths)
    samples = [
        Sample(_pixels(path, reader), None if label is None else torch.tensor(label))
        for path, label in zip(drawn, labels, strict=True)
    ]
    held_back = [Sample(_pixels(path, reader)) for path in spare]
    return Dataset(name, samples, contents, notes=notes, held_back=held_back)


def _pixels(path: Path, reader: Reader) -> dict[str, Tensor]:
    mode = "L" if getattr(reader.config, "num_channels", 3) == 1 else "RGB"
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable image ({error}). Remove or replace it.") from None
    return {key: tensor[0] for key, tensor in reader.image_processor(image, return_tensors="pt").items()}
