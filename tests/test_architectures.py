"""A sample of the sweep over transformers' families. `python tests/sweep.py` runs all of it."""

import pytest
from families import OVERRIDES
from sweep import PORTABLE, outcomes

EXPECTED = {
    **dict.fromkeys(("bart", "clip", "flaubert", "jamba", "llava", "marian"), (PORTABLE, PORTABLE)),
    "mamba": (PORTABLE, "ptq's layout: transformers fails on this architecture's packed layers"),
    "wav2vec2": ("ptq's layout: the compressed-tensors layout has no convolution",) * 2,
}


@pytest.mark.parametrize("family", EXPECTED)
def test_a_family_runs_as_its_float_export_or_says_why_not_while_planning(monkeypatch, tmp_path, family):
    # Marian computes its table of positions number by number, each time that it is built.
    monkeypatch.setitem(OVERRIDES, "marian", OVERRIDES.get("marian", {}) | {"max_position_embeddings": 32})
    for found, expected in zip(outcomes(family, tmp_path), EXPECTED[family], strict=True):
        assert found.startswith(expected)
