"""Arguments that every back end refuses."""

import pytest
import torch

from ptq_cli.formats.elements import E4M3, IntFormat
from ptq_cli.kernel.cpu import CpuBackend
from ptq_cli.kernel.reference import TorchBackend


@pytest.mark.parametrize("body", [TorchBackend(), CpuBackend("portable")], ids=lambda body: body.name)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.ones(8)}, "values must be a float32 matrix"),
        ({"values": torch.ones(2, 8, dtype=torch.bfloat16)}, "not torch.bfloat16"),
        ({"values": torch.ones(2, 8, device="meta")}, "must be on cpu"),
        ({"scales": torch.ones(1, 3)}, "each of 2 blocks"),
        ({"zero_points": torch.ones(2, 1)}, r"zero_points must be \[2, 3\]"),
        ({"zero_points": torch.ones(2, 3), "element": E4M3}, "need an integer element"),
        ({"importance": torch.ones(2, 7)}, "rows of 8"),
        ({"importance": torch.ones(0, 8)}, "one or more rows"),
        ({"norm": 0.0}, "norm must be positive"),
        ({"norm": torch.nan}, "norm must be positive"),
        ({"unit": torch.inf}, "unit must be positive and finite"),
    ],
)
def test_bad_arguments_are_named(body, change, message):
    arguments = {"values": torch.ones(2, 8), "scales": torch.ones(2, 3), "element": IntFormat(4)}
    with pytest.raises(ValueError, match=message):
        body.quantize_error(**arguments | change)
