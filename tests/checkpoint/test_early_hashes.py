"""The hashes that the command line begins before it has imported the rest."""

import hashlib

import pytest
from support import randn, read_json, save

from ptq_cli.checkpoint.early_hashes import begin_hashing, early_hash


@pytest.mark.parametrize("given", ["", "model.safetensors"])
def test_the_hash_is_that_of_the_whole_file(tmp_path, given):
    (path := tmp_path / "model.safetensors").write_bytes(content := bytes(range(251)) * 40_000)
    begin_hashing(tmp_path / given)
    assert early_hash(path).result() == hashlib.sha256(content).hexdigest()


def test_the_manifest_has_the_hash_of_a_source_that_was_replaced_meanwhile(monkeypatch, tmp_path, ptq):
    path, begun = save(tmp_path / "model.safetensors", {"layers.0.up_proj.weight": randn(64, 64)}), []

    def begin_and_replace(source):
        begin_hashing(source)
        begun.append(source)
        save(tmp_path / "new", {"layers.0.up_proj.weight": randn(64, 64, seed=1)}).replace(path)

    monkeypatch.setattr("ptq_cli.checkpoint.early_hashes.begin_hashing", begin_and_replace)
    assert ptq("quantize", path, "-o", "q", "--threads", "2").code == 0 and begun == [path]
    (record,) = read_json(tmp_path / "q" / "ptq_manifest.json")["source"]["files"].values()
    assert record["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_large_source_is_left_to_be_read_once(tmp_path):
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2_000_000_000)
    begin_hashing(tmp_path)
    assert early_hash(path) is None
