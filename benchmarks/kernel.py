"""Times the native quantize-error kernel beside the torch reference and the processor's vector limit.

    python benchmarks/kernel.py [--threads N] [--body NAME | --device cuda:0] [--all]

Exits with 1 when a case misses its required speed-up, or on a GPU its share of the limit.
docs/kernel.md explains the limit.
"""

import argparse
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ptq_cli.formats.elements import E2M1, E4M3, ElementFormat, IntFormat
from ptq_cli.kernel import _native
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.cuda import checked_cuda_backend
from ptq_cli.kernel.reference import TorchBackend

INT4 = IntFormat(4)
WEIGHTS = 4096 * 4096  # one attention projection of a 7B model
GPU_WEIGHTS, GPU_CALLS = 4 * WEIGHTS, 10  # far more than its cache holds, and enough calls to hide the first launch
REQUIRED_GPU_SHARE = 0.7
SLICE_WEIGHTS = 256 * 1024  # few enough for the reference's temporaries to stay in cache


@dataclass(frozen=True)
class Case:
    element: ElementFormat
    norm: float
    width: int
    candidates: int
    required_speedup: int = 0
    asymmetric: bool = False

    def __str__(self) -> str:
        return f"{self.element.name}{' asym' if self.asymmetric else ''}, p = {self.norm:g}"


CASES = (
    Case(INT4, 2.0, 64, 48, required_speedup=50),
    Case(INT4, 2.4, 64, 48, required_speedup=20),
    Case(INT4, 3.0, 64, 32, required_speedup=50),
    Case(INT4, 3.5, 64, 48, required_speedup=20),
    Case(E4M3, 2.0, 128, 48, required_speedup=20),
    Case(E2M1, 2.0, 16, 48, required_speedup=20),
    Case(INT4, 0.7, 64, 48),
    Case(INT4, 2.0, 64, 48, asymmetric=True),
    Case(IntFormat(8), 2.0, 4096, 48),
    Case(INT4, 2.0, 64, 1),
    Case(E4M3, 2.0, WEIGHTS, 48),
)

# Vector operations for one weight and one candidate, counted in kernels/rounding.h: (multiplies and
# multiply-adds, square roots, all others). Loads and the work per block are not counted.
INTEGER_GRID, ZERO_POINT_GRID, FLOAT_GRID = (2, 0, 3), (2, 0, 5), (2, 0, 6)
POWERS = {2.0: (1, 0, 0), 2.4: (10, 0, 2), 3.0: (2, 0, 1), 3.5: (3, 1, 1), 0.7: (12, 0, 17)}


def operations(case: Case) -> tuple[int, ...]:
    grid = INTEGER_GRID if isinstance(case.element, IntFormat) else FLOAT_GRID
    return tuple(map(sum, zip(ZERO_POINT_GRID if case.asymmetric else grid, POWERS[case.norm], strict=True)))


def best_rates(runs: list[Callable[[], float]], rounds: int) -> list[float]:
    """The highest work per second of each run. Runs take turns, so a busy moment spoils none of them."""

    def rate(run: Callable[[], float]) -> float:
        start = time.perf_counter()
        return run() / (time.perf_counter() - start)

    return [max(rates) for rates in zip(*([rate(run) for run in runs] for _ in range(rounds)), strict=True)]


def run_probe(backend: CpuBackend, probe: _native.Probe) -> float:
    """Returns the number of operations, over all lanes and threads."""
    with ThreadPoolExecutor(backend.threads) as pool:
        return sum(pool.map(lambda _: _native.probe(backend.name, probe, 4_000_000), range(backend.threads)))


def vector_limit(case: Case, peaks: dict[_native.Probe, float]) -> float:
    """Evaluations per second if the busiest kind of pipe never waited."""
    multiplies, roots, others = operations(case)
    return 1 / max(
        multiplies / peaks[_native.Probe.MULTIPLY_ADD],
        roots / peaks[_native.Probe.SQUARE_ROOT],
        (multiplies + roots + others) / max(peaks.values()),
    )


def kernel_run(backend: Backend, case: Case, weights: Tensor, calls: int = 1) -> Callable[[], float]:
    """Calls with scales around the min-max one, which return their number of evaluations."""
    values = weights.view(-1, min(case.width, len(weights)))
    shrink = torch.linspace(1.1, 0.6, case.candidates, device=weights.device)
    scales = values.abs().amax(dim=1, keepdim=True) / case.element.highest * shrink
    zero_points = torch.full_like(scales, -1.0) if case.asymmetric else None

    def run() -> float:
        for _ in range(calls):
            backend.quantize_error(values, scales, case.element, zero_points=zero_points, norm=case.norm)
        if weights.is_cuda:
            torch.cuda.synchronize(weights.device)
        return calls * len(weights) * case.candidates

    return run


def gpu_limit(case: Case, operations_rate: float, bytes_rate: float) -> float:
    """Evaluations per second if the card did nothing but the rule's operations, or else only moved the arrays."""
    count = sum(operations(case)) - (case.norm != 2)  # a GPU takes a magnitude for free
    nbytes = 4 / case.candidates + 4 * (2 + case.asymmetric) / case.width
    return min(operations_rate / count, bytes_rate / nbytes)


def on_gpu(index: int, cases: list[Case], size: int = GPU_WEIGHTS) -> int:
    backend, card = checked_cuda_backend(index), torch.cuda.get_device_properties(index)
    lanes = 64 if (card.major, card.minor) <= (8, 0) else 128  # float32 lanes in a multiprocessor
    peak = card.multi_processor_count * lanes * card.clock_rate * 1e3
    bandwidth = 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8
    weights = 0.02 * torch.randn(size, device=backend.device)
    print(
        f"{card.name}, torch {torch.__version__}, peak {peak / 1e12:.1f} T operations/s and {bandwidth / 1e12:.2f} TB/s"
    )
    print("Rates are G evaluations/s; an evaluation is one weight with one candidate.\n")
    print(f"{'case':18}{'n':>10}{'C':>4}{'cuda':>9}{'torch':>9}{'speed-up':>10}{'limit':>9}{'of limit':>10}")
    missed = False
    for case in cases:
        (native,) = best_rates([kernel_run(backend, case, weights, GPU_CALLS)], rounds=5)
        (reference,) = best_rates([kernel_run(TorchBackend(backend.device), case, weights)], rounds=2)
        limit = gpu_limit(case, peak, bandwidth)
        missed |= (too_slow := bool(case.required_speedup) and native < REQUIRED_GPU_SHARE * limit)
        print(
            f"{case!s:18}{case.width:10}{case.candidates:4}{native / 1e9:9.0f}{reference / 1e9:9.1f}"
            f"{native / reference:9.0f}x{limit / 1e9:9.0f}{native / limit:10.0%}"
            + (f"  below {REQUIRED_GPU_SHARE:.0%}" if too_slow else "")
        )
    return int(missed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1, help="for the kernel and for torch (default 1)")
    parser.add_argument("--body", choices=cpu_bodies(), default=cpu_bodies()[0])
    parser.add_argument("--all", action="store_true", help="add the cases with no required speed-up")
    parser.add_argument("--device", help="time the CUDA body on this GPU instead, such as cuda:0")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    backend = CpuBackend(arguments.body, arguments.threads)

    cases = [case for case in CASES if case.required_speedup or arguments.all]
    if arguments.device:
        return on_gpu(torch.device(arguments.device).index or 0, cases)

    weights = 0.02 * torch.randn(WEIGHTS, generator=torch.Generator().manual_seed(0))
    probes = [partial(run_probe, backend, probe) for probe in _native.Probe]
    rates = best_rates(probes + [kernel_run(backend, case, weights) for case in cases], rounds=15)
    peaks, natives = dict(zip(_native.Probe, rates, strict=False)), rates[len(probes) :]
    wholes = best_rates([kernel_run(TorchBackend(), case, weights) for case in cases], rounds=2)
    # Freeing 24 MB makes glibc keep smaller blocks for reuse, so the slices meet no page faults.
    torch.empty(6_000_000)
    slices = best_rates([kernel_run(TorchBackend(), case, weights[:SLICE_WEIGHTS]) for case in cases], rounds=15)

    print(f"{backend.name} body, {backend.threads} thread(s), torch {torch.__version__}")
    print("Peak G operations/s:", ", ".join(f"{p.name.lower()} {r / 1e9:.1f}" for p, r in peaks.items()))
    print("Rates are G evaluations/s; an evaluation is one weight with one candidate.\n")
    print(f"{'':40}{'whole tensor':>18}{'cached slice':>18}")
    print(f"{'case':18}{'n':>10}{'C':>4}{'native':>8}", end="")
    print(f"{'torch':>8}{'speed-up':>10}" * 2 + f"{'limit':>8}{'of limit':>10}")

    missed = False
    for case, native, whole, cached in zip(cases, natives, wholes, slices, strict=True):
        limit = vector_limit(case, peaks)
        too_slow = native < case.required_speedup * whole
        missed |= too_slow
        print(
            f"{case!s:18}{case.width:10}{case.candidates:4}{native / 1e9:8.2f}"
            + "".join(f"{rate / 1e9:8.3f}{native / rate:9.0f}x" for rate in (whole, cached))
            + f"{limit / 1e9:8.2f}{native / limit:10.0%}"
            + (f"  below {case.required_speedup}x" if too_slow else "")
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
