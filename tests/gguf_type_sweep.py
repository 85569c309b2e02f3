"""Every GGUF type against llama.cpp's own encoder, over magnitudes from 1e-8 to 1e8.

`python tests/gguf_type_sweep.py` runs every case. pytest runs a sample.
"""

import ctypes
import functools
import itertools
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
from ml_dtypes import bfloat16

import ptq_cli
from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.release.reader import open_release
from ptq_cli.targets.gguf.carry import Drift, carried_rows

TYPES = [*(name for name in BLOCK_TYPES if name not in CODEBOOKS), "MXFP4"]
# What has the magnitude, among weights of 0.02.
PLACES = {"all": np.s_[:], "row": np.s_[3], "weight": np.s_[3, 70]}
CASES = list(itertools.product(TYPES, PLACES, [10.0**power for power in range(-8, 9)]))
# The default search lowers cubes, and the errors here are squares.
MARGIN = 1.05


@functools.cache
def _ggml():
    programs = Path(shutil.which("llama-quantize")).resolve().parent
    found = (path for folder in (programs, programs.parent / "lib") for path in folder.glob("libggml-base.*"))
    return ctypes.CDLL(str(next(found)))


def by_llama_cpp(weights, kind):
    stored = np.zeros(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    places = (ctypes.c_void_p(each.ctypes.data) for each in (weights, stored))
    _ggml().ggml_quantize_chunk(int(kind), *places, *map(ctypes.c_int64, (0, *weights.shape)), None)
    return stored


def by_ptq(weights, kind, folder, **keys):
    safetensors.numpy.save_file({"proj.weight": weights.astype(bfloat16)}, source := folder / "layer.safetensors")
    recipe = ptq_cli.Recipe(scheme="mxfp4a16" if kind.name == "MXFP4" else kind.name, target="ptq", **keys)
    ptq_cli.quantize(source, folder / "out", recipe, device="cpu", force=True)
    if kind.name != "MXFP4":
        return safetensors.numpy.load_file(folder / "out" / "model.safetensors")["proj.weight_blocks"]
    release = open_release(folder / "out")
    layer = release.layer("proj.weight", release.manifest.stored["proj.weight"])
    return next(carried_rows(layer, [slice(0, len(weights))], Drift()))


@np.errstate(all="ignore")
def outcome(name, place, magnitude, folder):
    """ "stored" or "refused". Raises if ptq loses more than llama.cpp, or refuses what llama.cpp holds."""
    normal, kind = np.random.default_rng(0).standard_normal((32, 512)), gguf.GGMLQuantizationType[name]
    weights = 0.02 * normal
    weights[PLACES[place]] = magnitude * (1 if place == "weight" else normal[PLACES[place]])
    weights = weights.astype(bfloat16).astype(np.float32)
    theirs = np.square(gguf.dequantize(by_llama_cpp(weights, kind), kind) - weights.astype(np.float64))
    try:
        ours = np.square(gguf.dequantize(by_ptq(weights, kind, folder), kind) - weights.astype(np.float64))
    except ptq_cli.InputError as error:
        assert "proj.weight" in str(error), error
        assert not theirs.sum() < 0.9 * np.square(weights).sum(), "refused, though llama.cpp holds it"
        return "refused"
    assert np.isfinite(ours).all()
    others = np.arange(len(weights)) != 3
    for label, rows in {"all rows": slice(None), "the other rows": others}.items():
        ratio = ours[rows].sum() / theirs[rows].sum()
        # A lone peak is off by a rounding of its fp16 scale, which is luck.
        luck = (np.abs(weights[rows]).max() * 2.0**-10) ** 2
        assert not ours[rows].sum() > MARGIN * theirs[rows].sum() + luck, f"{ratio:.3g} times the error in {label}"
    return "stored"


def main():
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            try:
                counts[outcome(*case, Path(folder))] += 1
            except AssertionError as error:
                counts["failed"] += 1
                print(*case, error)
    print(dict(counts))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
