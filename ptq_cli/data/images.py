"""A folder of images. A class may be given by each image's folder, or by its file name."""

from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from ptq_cli.base.errors import InputError, listing
from ptq_cli.data.files import named_by_files
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")

# The value of white in the modes that Pillow would clip to 8 bits. Some versions open a 16-bit PNG as I.
_WHITE = {"I": 65535, "F": 1}


def image_dataset(folder: Path, paths: list[Path], request: Request, reader: Reader) -> Dataset:
    drawn, spare = request.draw_apart(paths)
    in_folders = all(path.parent != folder for path in drawn)
    labels = [reader.class_of(path.parent.name if in_folders else path.stem) for path in drawn]
    notes = [f"Each image's {'folder' if in_folders else 'file'} name is taken as its class."]
    if request.seed is not None or any(label is None for label in labels):
        labels, notes = [None] * len(drawn), []
    name, contents = named_by_files(folder, paths)
    samples, series = [], []
    for path, label in zip([*drawn, *spare], [*labels, *[None] * len(spare)], strict=True):
        image, has_frames = read_image(
            path, str(path), "L" if getattr(reader.config, "num_channels", 3) == 1 else "RGB"
        )
        inputs = {key: tensor[0] for key, tensor in reader.image_processor(image, return_tensors="pt").items()}
        samples.append(Sample(inputs, None if label is None else torch.tensor(label)))
        series += [path.name] * has_frames
    notes += [f"Only the first frame is used of {listing(series)}."] * bool(series)
    return Dataset(name, samples[: len(drawn)], contents, notes=notes, held_back=samples[len(drawn) :])


def read_image(source: Path | IO[bytes], name: str, mode: str = "RGB") -> tuple[Image.Image, bool]:
    """The image in that mode, and whether the file has further frames."""
    try:
        with Image.open(source) as file:
            return _in_bytes(ImageOps.exif_transpose(file), name).convert(mode), getattr(file, "is_animated", False)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{name} is not a readable image ({cause}). Remove or replace it.") from None


def _in_bytes(image: Image.Image, name: str) -> Image.Image:
    if (white := _WHITE.get(image.mode.partition(";")[0])) is None:
        return image
    values = np.asarray(image, np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"{name} has values from {values.min():g} to {values.max():g}, so ptq cannot tell which is white. "
            "Save it with 8 or 16 bits, or give a file of tensors."
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
