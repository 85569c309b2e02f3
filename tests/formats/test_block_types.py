"""GGUF's blocks, against the gguf package's decoders."""

import gguf
import numpy as np
import pytest

from ptq_cli.formats.block_types import BLOCK_TYPES, nearest_type
from ptq_cli.formats.elements import CODEBOOKS, IQ4
from ptq_cli.formats.layout import weight_layout
from ptq_cli.formats.schemes import gguf_scheme


@pytest.mark.parametrize("kind", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
def test_any_bytes_mean_what_they_do_to_gguf_and_pack_back(kind):
    theirs = gguf.GGMLQuantizationType[kind.name]
    assert (kind.size, kind.nbytes) == gguf.GGML_QUANT_SIZES[theirs]
    blocks = np.random.default_rng(0).integers(0, 256, (400, kind.nbytes), np.uint8)
    with np.errstate(all="ignore"):
        stored = blocks[np.isfinite(gguf.dequantize(blocks, theirs)).all(axis=1)][:300].reshape(100, -1)
    layout = weight_layout(gguf_scheme(kind), (100, 3 * kind.size), "F16", True)
    quantized = layout.restore(lambda _: stored)
    np.testing.assert_array_equal(quantized.dequantize("F32"), gguf.dequantize(stored, theirs))
    np.testing.assert_array_equal(layout.store_codes(quantized), stored)


def test_the_table_is_ggmls_and_each_value_takes_its_nearest_level():
    assert IQ4.levels.tolist() == list(gguf.quants.IQ4_NL.kvalues)
    values = np.random.default_rng(0).uniform(-140, 140, 5000).astype(np.float32)
    codes = np.abs(values[:, None] - IQ4.levels).argmin(axis=1)
    np.testing.assert_array_equal(IQ4.nearest(values), IQ4.levels[codes])
    np.testing.assert_array_equal(IQ4.encode(IQ4.nearest(values)), codes)


def test_the_nearest_type_has_no_fewer_bits():
    found = {name: nearest_type(kind, 576).name for name, kind in BLOCK_TYPES.items() if kind.size == 256}
    assert found == dict.fromkeys(("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", *CODEBOOKS), "IQ4_NL") | {
        "Q5_K": "Q5_0",
        "Q6_K": "Q8_0",
    }
    assert all(nearest_type(kind, 512) is kind for kind in BLOCK_TYPES.values())
