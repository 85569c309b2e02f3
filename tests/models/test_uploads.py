"""Reading the next block in the background, with the CPU in a GPU's place."""

import shutil
import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import NARROW, save

import ptq_cli
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.models.spill import Allowance
from ptq_cli.models.streamed import StreamedModel, weights_of

SECOND = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def like_a_gpu(monkeypatch):
    return lambda nbytes=1 << 40: monkeypatch.setattr("ptq_cli.models.uploads.gpu_memory", lambda _: nbytes)


@pytest.fixture
def watched(tiny):
    """A stream, the count of each tensor's reads, and a signal for `SECOND`'s. A tensor is filled with its count."""

    def prepared():
        source, reads, was_read = open_checkpoint(tiny()), Counter(), threading.Event()

        def read(name):
            reads[name] += 1
            tensor = torch.full(source.tensors[name].shape, float(reads[name]))
            if name == SECOND:
                was_read.set()
            return tensor

        stream = StreamedModel(source, ModelCode(), replace(weights_of(source), read=read))
        stream.prepare("cpu", torch.float32)
        return stream, reads, was_read

    return prepared


@pytest.mark.parametrize("is_changed", [False, True])
def test_the_next_block_is_read_meanwhile_and_again_only_if_it_changes(like_a_gpu, watched, is_changed):
    like_a_gpu()
    stream, _, was_read = watched()
    with stream.holding(*stream.blocks):
        assert was_read.wait(30)
        stream.reload([SECOND] * is_changed)
    with stream.holding(stream.blocks[1]):
        assert stream.model.get_parameter(SECOND).unique().tolist() == [1 + is_changed]


def test_a_block_is_not_read_early_where_it_would_crowd_the_gpu(like_a_gpu, watched):
    like_a_gpu(1000)
    stream, reads, _ = watched()
    with stream.holding(*stream.blocks):
        assert reads[SECOND.replace("1", "0")] == 1 and not reads[SECOND]


@pytest.mark.parametrize("keys", [{}, {"transforms": [{"kind": "equalize"}]}], ids=str)
def test_it_changes_no_byte(like_a_gpu, tiny, quantized, calibration, keys):
    keys = keys | {"scheme": "w4a16", "calibration": calibration | {"samples": 16}}
    expected = quantized(source := tiny(num_hidden_layers=3, **NARROW), **keys)
    like_a_gpu()
    found = quantized(source, **keys)
    assert (found / "ptq_manifest.json").read_bytes() == (expected / "ptq_manifest.json").read_bytes()


def test_a_broken_weight_is_reported_as_ever(like_a_gpu, tmp_path, tiny, quantized, calibration):
    like_a_gpu()
    source = shutil.copytree(tiny(), tmp_path / "broken")
    tensors = load_file(source / "model.safetensors")
    save(source / "model.safetensors", tensors | {SECOND: tensors[SECOND] * torch.nan})
    with pytest.raises(ptq_cli.InputError, match="holds NaN"):
        quantized(source, calibration=calibration)


def test_a_copy_counts_against_its_allowance_while_it_lives():
    allowance, tensor = Allowance(100), torch.arange(20.0)
    copy = allowance.copy_of(tensor)
    assert torch.equal(copy, tensor) and copy.data_ptr() != tensor.data_ptr()
    assert (allowance.left, allowance.copy_of(tensor)) == (20, None)
    del copy
    assert allowance.left == 100
