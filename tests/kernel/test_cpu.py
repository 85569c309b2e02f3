"""Threads, determinism and the choice of a body."""

import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ptq_cli.formats.elements import E4M3, IntFormat
from ptq_cli.kernel import cpu
from ptq_cli.kernel.cpu import CpuBackend, best_cpu_backend, cpu_bodies

INT4 = IntFormat(4)
each_body = pytest.mark.parametrize("body", cpu_bodies())


def problem(blocks, width, candidates):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(blocks, width, generator=generator)
    return values, 0.2 + torch.rand(blocks, candidates, generator=generator)


@each_body
@pytest.mark.parametrize("shape", [(3001, 64, 48), (37, 5000, 23), (1, 3_000_001, 2)], ids=str)
def test_the_thread_count_does_not_change_a_bit(body, shape):
    values, scales = problem(*shape)
    importance = values[:7].abs()
    one, *others = (
        CpuBackend(body, threads).quantize_error(values, scales, INT4, importance=importance, norm=2.4)
        for threads in (1, 2, 7)
    )
    assert all(torch.equal(one, other) for other in others)


@each_body
@pytest.mark.parametrize("shape", [(999, 64, 48), (9, 5000, 3)], ids=str)
def test_slices_on_python_threads_give_the_bits_of_one_call(body, shape):
    values, scales = problem(*shape)
    backend = CpuBackend(body)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(backend.quantize_error, values.chunk(9), scales.chunk(9), [E4M3] * 9))
    assert torch.equal(torch.cat(parts), backend.quantize_error(values, scales, E4M3))


@each_body
@pytest.mark.parametrize("norm", [2.0, 2.4])
def test_equal_candidates_tie_wherever_they_stand(body, norm):
    values, scales = problem(20, 71, 1)
    errors = CpuBackend(body).quantize_error(values, scales.expand(-1, 39), INT4, norm=norm)
    assert (errors == errors[:, :1]).all()


@each_body
def test_a_huge_block_is_summed_accurately(body):
    values = torch.full((1, 10_000_000), 0.3)
    errors = CpuBackend(body, threads=2).quantize_error(values, torch.ones(1, 16), INT4)
    assert errors[0].tolist() == pytest.approx([values.numel() * 0.09] * 16, rel=2e-5)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_bodies_are_those_that_the_processor_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "avx512bw"}, "avx2": {"avx2", "fma"}, "neon": {"asimd"}, "portable": set()}
    assert cpu_bodies() == [body for body, features in needs.items() if features <= flags]


def test_the_best_body_is_chosen_without_a_warning():
    assert best_cpu_backend(3, warn=pytest.fail) == CpuBackend(cpu_bodies()[0], threads=3)


@pytest.mark.skipif(len(cpu_bodies()) == 1, reason="this processor has no vector body")
def test_a_wrong_body_is_passed_over_with_a_warning(monkeypatch):
    best, second = cpu_bodies()[:2]
    correct = CpuBackend.quantize_error

    def wrong_in_the_best_body(self, *arguments, **options):
        return correct(self, *arguments, **options) * (1.01 if self.name == best else 1.0)

    monkeypatch.setattr(CpuBackend, "quantize_error", wrong_in_the_best_body)
    monkeypatch.setattr(cpu, "_self_check", cpu._self_check.__wrapped__)
    warnings = []
    assert best_cpu_backend(1, warnings.append).name == second
    assert len(warnings) == 1
    assert f"The {best} kernel failed" in warnings[0]


def test_an_unusable_body_or_thread_count_is_refused():
    with pytest.raises(ValueError, match="not 'mmx'"):
        CpuBackend("mmx")
    with pytest.raises(ValueError, match="at least 1"):
        CpuBackend("portable", threads=0)


def test_the_rounding_header_needs_no_standard_library(require_tools):
    require_tools("c++")
    header = Path(__file__).parents[2] / "kernels" / "rounding.h"
    command = ["c++", "-std=c++17", "-nostdinc", "-fsyntax-only", "-x", "c++", "-"]
    subprocess.run(command, input=f'#include "{header}"', text=True, check=True)
