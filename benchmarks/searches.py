"""ptq's searches beside the packages that they come from, on a model's own weights, in one process.

    pip install ".[benchmark]" && python benchmarks/searches.py [--model ID]

Exits with 1 when `hqq` loses more than the hqq package, or `mse` is less than 30 times as fast as Brevitas.
"""

import argparse
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from brevitas.nn import QuantLinear
from brevitas.quant.scaled_int import Int8WeightPerChannelFloatMSE
from hqq.core.quantize import Quantizer
from processes import SMOL
from torch import Tensor

from ptq_cli import Recipe
from ptq_cli.base.dtypes import LIMITS, widen
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.cpu import best_cpu_backend
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.scales.choose import choose_scales

REQUIRED_SPEEDUP = 30
BACKEND = best_cpu_backend(1, print)


def ptq_search(**keys: object) -> tuple[Callable[[Tensor], Scales], Callable[[Tensor], Tensor]]:
    """A recipe's scale search, and its round trip. Scales and zero points stay float32, as the peers' do."""
    settings = settings_for(resolve(Recipe(**keys)))

    def search(weight: Tensor) -> Scales:
        with np.errstate(all="ignore"):
            return choose_scales(weight.numpy(), settings, "F32", BACKEND)[0]

    def round_trip(weight: Tensor) -> Tensor:
        quantized, _ = round_to_nearest(weight.numpy(), search(weight), settings.scheme, LIMITS["F32"].largest)
        return torch.from_numpy(quantized.dequantize("F32"))

    return search, round_trip


def hqq_package(bits: int) -> Callable[[Tensor], Tensor]:
    def round_trip(weight: Tensor) -> Tensor:
        settings = {"group_size": 64, "axis": 1, "round_zero": bits == 4, "bitpack": False, "device": "cpu"}
        codes, meta = Quantizer.quantize(weight, bits, **settings)
        return ((codes - meta["zero"]) * meta["scale"]).reshape(weight.shape)

    return round_trip


def brevitas_layer(weight: Tensor) -> QuantLinear:
    layer = QuantLinear(*weight.shape[::-1], bias=False, weight_quant=Int8WeightPerChannelFloatMSE, weight_bit_width=4)
    layer.weight.data = weight
    return layer


def timed(function: Callable, inputs: list) -> tuple[list, float]:
    start = time.perf_counter()
    return [function(each) for each in inputs], time.perf_counter() - start


def report(name: str, restored: list[Tensor], weights: list[Tensor], seconds: float) -> np.ndarray:
    errors = torch.cat([(after - before).ravel() for after, before in zip(restored, weights, strict=True)]).double()
    figures = np.array([errors.abs().mean(), errors.square().mean().sqrt()])
    print(f"{name:28}mean |error| {figures[0]:.5f}   RMS {figures[1]:.5f}   {seconds:6.3f} s")
    return figures


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    tensors = open_checkpoint(parser.parse_args().model).tensors
    layers = [tensor for name, tensor in tensors.items() if name.endswith("proj.weight")][::15]
    weights = [torch.from_numpy(widen(layer.read())) for layer in layers]
    torch.set_num_threads(1)
    print(f"Every 15th layer, {sum(map(torch.numel, weights)):,} weights, one thread")

    missed = False
    for bits in (2, 3, 4, 8):
        ours = ptq_search(method="hqq", scheme=f"w{bits}a16", group_size=64)[1]
        found = []
        for name, function in (("hqq package", hqq_package(bits)), ("ptq hqq", ours)):
            restored, seconds = timed(function, weights)
            found.append(report(f"{name}, {bits} bits", restored, weights, seconds))
        missed |= bool((found[1] > found[0]).any())

    # Brevitas's preset is per channel, with squared error and 20 candidates. ptq keeps its own 32 and more.
    search, round_trip = ptq_search(scheme="w4a16", granularity="channel", scales={"norm": 2})
    ours, theirs = [], []
    for _ in range(3):
        restored, seconds = timed(lambda layer: layer.quant_weight().value, list(map(brevitas_layer, weights)))
        theirs.append(seconds)
        ours.append(timed(search, weights)[1])
    report("Brevitas MSE, 4 bits", restored, weights, min(theirs))
    report("ptq mse, 4 bits", list(map(round_trip, weights)), weights, min(ours))
    print(f"The mse search is {min(theirs) / min(ours):.0f} times as fast")
    return int(missed or min(theirs) < REQUIRED_SPEEDUP * min(ours))


if __name__ == "__main__":
    sys.exit(main())
