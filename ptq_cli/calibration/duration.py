"""About how long a calibrated run will take: its multiplications, over the rate of this machine's."""

import time
from collections.abc import Iterable

import torch

from ptq_cli.base.devices import torch_threads
from ptq_cli.calibration.data import CalibrationData
from ptq_cli.distributed.worker import Worker
from ptq_cli.kernel.floats import float_product
from ptq_cli.kernel.products import ByteProducts
from ptq_cli.models.graph import expert_place
from ptq_cli.models.products import integer_products_for
from ptq_cli.plan.plan import Layer
from ptq_cli.plan.resources import hidden_width
from ptq_cli.plan.sampling import routed_share
from ptq_cli.rounding.methods import MOST_COUPLED_ROWS

# Of the rate of one large product, what the passes reach, and what solving does. Both are from whole runs.
_PASSES_SHARE, _SOLVING_SHARE = 0.7, 0.35
# Norms, attention and Python take as long as float32 products would with rows this much wider, whatever the dtype.
_BETWEEN_PRODUCTS = 300
# Writing text multiplies few rows at a time.
_WRITING_PASSES = 3
_TIMINGS = 12
_SIDES = {"cpu": 768, "cuda": 4096}


def estimated_seconds(data: CalibrationData, worker: Worker) -> int:
    """A rough figure, which is meant to be within a factor of two."""
    (fine, coarse, solving), device = operations(data), worker.backend.device
    has_bytes = isinstance(integer_products_for(device, data.dtype, may_be_coarse=True), ByteProducts)
    narrow, exact = (product_rate(device, dtype, worker.threads) for dtype in (data.dtype, None))
    seconds = (fine + coarse / (2 if has_bytes else 1)) / narrow / _PASSES_SHARE + solving / exact / _SOLVING_SHARE
    seconds += (fine + coarse) / exact * _BETWEEN_PRODUCTS / hidden_width(data.plan)
    return round(float(f"{seconds / worker.count:.2g}"))


def product_rate(device: str, dtype: torch.dtype | None, threads: int) -> float:
    """Operations in a second of a square product, as a model in `dtype` takes it, or else as the solver does."""
    side, seconds = _SIDES[device.partition(":")[0]], []
    matrix = torch.ones(side, side, dtype=dtype or torch.float32, device=device)
    integers = dtype and integer_products_for(device, dtype)
    with torch_threads(threads):
        packed = integers and integers.pack(matrix)
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            float((integers.linear(matrix, packed) if integers and packed else float_product(matrix, matrix))[0, 0])
            seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def operations(data: CalibrationData) -> tuple[float, float, float]:
    """Floating-point operations: on activations, in the model's dtype; those that may be in bytes; and solving's."""
    plan, recipe, tokens = data.plan, data.plan.recipe, data.replayed_tokens
    config, layers = data.reader.text_config, plan.block_layers
    share = routed_share(plan, config)

    def per_token(costs: Iterable[tuple[Layer, float]]) -> float:
        return sum(cost * (share if expert_place(layer.name) else 1) for layer, cost in costs)

    forward = per_token((layer, 2 * layer.tensor.size) for layer in layers)
    head = 2 * getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0) * data.is_language_model
    solved = [layer for layer in layers if layer.uses_hessian]
    # A Hessian and a cross term, of which layers with the same input need only one.
    sums = per_token((each, each.shape[1] ** 2 / 2 + 2 * each.tensor.size * plan.needs_original) for each in solved)
    fine = tokens * forward * (1 + plan.needs_original) + 2 * (forward + head) * min(tokens, data.judged_tokens)
    coarse = tokens * sums
    if plan.end_loss_layers:
        outputs = per_token((each, each.shape[0] * min(each.shape[0], MOST_COUPLED_ROWS)) for each in solved)
        coarse += tokens * (3 * forward + 2 * head + outputs)
    coarse += _WRITING_PASSES * (forward + head) * (data.writing.tokens if data.writing else 0)
    fine += 4 * (forward + head) * (data.tokens - tokens) * (recipe.distillation.epochs if recipe.distillation else 0)
    return fine, coarse, sum(map(_solving, solved))


def _solving(layer: Layer) -> float:
    (rows, columns), keys = layer.shape, layer.settings.rounding
    # The sweep and the cost of nearest rounding each take half a product with the Hessian.
    products = 1 + keys.method.corrects + (keys.refinements or 0)
    return columns**3 / 3 + 2 * products * columns**2 * rows
