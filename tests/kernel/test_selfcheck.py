"""The self-check notices a fault in any one path of a body."""

import pytest
import torch

from ptq_cli.formats.elements import E2M1, E4M3, E5M2
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.kernel.selfcheck import NORMS, mismatch


class FaultyBackend:
    name = "faulty"
    device = "cpu"
    place = staticmethod(torch.from_numpy)

    def __init__(self, fault):
        self.fault = fault

    def quantize_error(self, values, scales, element, **options):
        call = self.fault({"values": values, "scales": scales, "element": element, **options})
        return TorchBackend().quantize_error(**call)


def replacing(key, old, new):
    return lambda call: call | {key: new} if call[key] == old else call


FAULTS = {
    "ignores zero points": lambda call: call | {"zero_points": None},
    "ignores importance": lambda call: call | {"importance": None},
    "ignores the unit": lambda call: call | {"unit": 1.0},
    "ignores the sign of a scale": lambda call: call | {"scales": call["scales"].abs()},
    "hides NaN": lambda call: call | {"values": call["values"].nan_to_num()},
    "confuses e4m3": replacing("element", E4M3, E5M2),
    "confuses e5m2": replacing("element", E5M2, E4M3),
    "confuses e2m1": replacing("element", E2M1, E4M3),
    **{f"is off at p = {norm}": replacing("norm", norm, norm + 0.01) for norm in NORMS},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported(fault):
    assert mismatch(FaultyBackend(FAULTS[fault]), TorchBackend()).startswith("faulty gives ")
