"""Codes, bit streams and dtypes against ml_dtypes and compressed-tensors."""

import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from ptq_cli.base.dtypes import BFLOAT16, LIMITS, narrow, widen
from ptq_cli.formats.elements import E2M1, E4M3, E5M2, IntFormat
from ptq_cli.formats.packing import pack, unpack

each_library = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


@each_library
@pytest.mark.parametrize(
    ("element", "dtype"),
    [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2), (E2M1, ml_dtypes.float4_e2m1fn)],
)
def test_every_float_code_is_that_of_ml_dtypes(element, dtype, convert):
    codes = np.arange(1 << element.bits, dtype=np.uint8)
    values = codes.view(dtype).astype(np.float32)
    codes, values = codes[np.isfinite(values)], values[np.isfinite(values)]
    np.testing.assert_array_equal(element.encode(convert(values)), codes)
    np.testing.assert_array_equal(element.decode(convert(codes)), values)


@each_library
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("count", [1, 31, 32, 100])
def test_integers_are_packed_as_compressed_tensors_packs_them(bits, count, convert):
    levels = np.random.default_rng(0).integers(-(1 << bits - 1), 1 << bits - 1, (5, count))
    codes = IntFormat(bits).encode(convert(levels.astype(np.float32)))
    stream = np.asarray(pack(codes, bits, 4)).view(np.int32)
    np.testing.assert_array_equal(stream, pack_to_int32(torch.tensor(levels, dtype=torch.int8), bits))
    np.testing.assert_array_equal(unpack(stream, bits, count), codes)


def test_every_bfloat16_and_tie_converts_as_in_ml_dtypes():
    bits = np.arange(1 << 16, dtype=np.uint16)
    values = bits.view(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(widen(bits.view(BFLOAT16)), values)
    finite = values[np.isfinite(values)].view(np.uint32)
    points = np.concatenate([finite + offset for offset in (0, 0x7FFF, 0x8000, 0x8001)]).view(np.float32)
    with np.errstate(over="ignore"):
        expected = points.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(narrow(points, "BF16").view(np.uint16), expected.view(np.uint16))


@pytest.mark.parametrize(("name", "dtype"), [("F32", np.float32), ("F16", np.float16), ("BF16", ml_dtypes.bfloat16)])
def test_limits_are_those_of_ml_dtypes(name, dtype):
    info, limits = ml_dtypes.finfo(dtype), LIMITS[name]
    assert (limits.largest, limits.smallest) == (float(info.max), float(info.smallest_subnormal))
    assert limits.infinity_bits == np.array(np.inf, dtype).view(f"i{info.bits // 8}")
