"""A source too large for the page cache gives its pages back, which changes no result."""

import errno
import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import randn, read_json, save

from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.header import StoredTensor, read_header
from ptq_cli.checkpoint.shards import ShardWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pages are released only on Linux")

EXPERTS = {"mlp.experts.gate_up_proj": randn(3, 128, 64), "mlp.experts.down_proj": randn(3, 64, 64)}
LEAVES = {"weight": (64, 128), "bias": (64,)}
SOURCES = {
    "plain": {"a.weight": randn(64, 128), "b.weight": randn(32, 128), "b.bias": randn(32)},
    "fp8": {"a.weight": randn(64, 128).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(())},
    "experts": EXPERTS,
    "transposed experts": {name: each.mT for name, each in EXPERTS.items()},
}


@pytest.fixture
def released(monkeypatch):
    """The file, offset and length of each release."""
    calls, advise = [], os.posix_fadvise

    def record(descriptor, offset, length, advice):
        assert advice == os.POSIX_FADV_DONTNEED
        calls.append((Path(f"/proc/self/fd/{descriptor}").readlink(), offset, length))
        advise(descriptor, offset, length, advice)

    monkeypatch.setattr(os, "posix_fadvise", record)
    return calls


@pytest.mark.parametrize("kind", SOURCES)
def test_each_byte_is_released_after_each_read_from_the_disk(monkeypatch, tmp_path, quantized, released, kind):
    source = save(tmp_path / "a.safetensors", SOURCES[kind]).resolve()
    cached = quantized(source)
    assert not released
    monkeypatch.setattr("ptq_cli.plan.resources._CACHED_SHARE", 0)
    streamed = quantized(source)
    counts, expected = np.zeros(source.stat().st_size), np.ones(source.stat().st_size)
    for path, offset, length in released:
        counts[offset : offset + length] += path == source
    for name, tensor in read_header(source).items():
        expected[tensor.offset : tensor.offset + tensor.nbytes] += "scale" not in name and kind != "plain"
    np.testing.assert_array_equal(counts, expected)
    assert any(path.name == "model.safetensors" for path, *_ in released)
    assert read_json(cached / "ptq_manifest.json") == read_json(streamed / "ptq_manifest.json")


def test_a_large_source_is_hashed_just_behind_the_work(monkeypatch, tmp_path, quantized, released):
    tensors = {f"layers.{index}.{leaf}": randn(*shape) for index in range(12) for leaf, shape in LEAVES.items()}
    source, read, leads = save(tmp_path / "a.safetensors", tensors).resolve(), StoredTensor.read_flat, []

    def watched(tensor, *span):
        hashed = max((offset + length for path, offset, length in released if path == source), default=0)
        leads.append(tensor.offset - hashed)
        return read(tensor, *span)

    monkeypatch.setattr("ptq_cli.plan.resources._CACHED_SHARE", 0)
    monkeypatch.setattr(StoredTensor, "read_flat", watched)
    manifest = read_json(quantized(source) / "ptq_manifest.json")
    assert manifest["source"]["files"]["a.safetensors"]["sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    assert len(leads) == len(tensors) and 0 <= min(leads) <= max(leads) < source.stat().st_size / 3


@pytest.mark.parametrize("releases_pages", [False, True])
def test_a_long_copy_releases_both_files_as_it_goes(tmp_path, released, releases_pages):
    source = save(tmp_path / "a.safetensors", {"table": randn(64, 1024).repeat(48, 1)}).resolve()
    table = read_header(source)["table"]
    writer = ShardWriter(tmp_path, [{"table": table}], 1 << 30, releases_pages=releases_pages)
    writer.copy(table)
    assert [path.name for path, *_ in released] == ["a.safetensors", "model.safetensors"] * 3 * releases_pages
    assert np.array_equal(writer.read("table"), table.read())


def test_hashing_releases_as_it_goes(tmp_path, released):
    (tmp_path / "file").write_bytes(content := np.random.default_rng(0).bytes(40_000_001))
    assert sha256(tmp_path / "file", releases_pages=True) == hashlib.sha256(content).hexdigest()
    assert [length < len(content) for *_, length in released] == [True, False]


def test_a_system_may_refuse_the_advice(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "not here")

    monkeypatch.setattr(os, "posix_fadvise", refuse)
    (tmp_path / "file").write_bytes(b"abc")
    assert sha256(tmp_path / "file", releases_pages=True) == hashlib.sha256(b"abc").hexdigest()
