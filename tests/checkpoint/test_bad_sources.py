"""Bad checkpoints end in exit 2, a message that says what they seem to be, and nothing on disk."""

import json
import pickle

import pytest
import torch
from support import randn, save, tiny_model

from ptq_cli import InputError, MachineError
from ptq_cli.checkpoint.hub import download_error


@pytest.fixture
def refusal(ptq, tmp_path):
    def message(source):
        before = set(tmp_path.rglob("*"))
        result = ptq("quantize", source, "-o", "deep/er/out", "--json")
        assert (result.code, result.json["error"]["kind"]) == (2, "input")
        assert "Traceback" not in result.err
        assert set(tmp_path.rglob("*")) == before
        return result.json["error"]["message"]

    return message


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("content", "seems"),
    [
        (b"", "is empty"),
        (b"\x10\x00", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"GGUF\x03\x00\x00\x00\x00\x00", "GGUF"),
        (b"hello, this is no model", "text"),
        (bytes(range(256)), "binary data"),
        (pickle.dumps({"a": 1}), "never unpickles"),
        (with_header({}), "holds no tensors"),
        (with_header({"a": entry([2, 2], 0, 16)}, bytes(15)), "truncated"),
        (with_header({"a": entry([2, 2], 0, 16)}, bytes(17)), "follow the last tensor"),
        (with_header({"a": entry([2, 3], 0, 16)}, bytes(16)), "damaged header"),
        (with_header({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}, bytes(12)), "overlaps"),
        (with_header({"a": entry([-1], 0, 4)}, bytes(4)), "damaged header"),
        (with_header({"a": entry([2], 0, 1, "F4")}, bytes(1)), "dtype 'F4'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_checkpoint(refusal, tmp_path, content, seems):
    (tmp_path / "m.safetensors").write_bytes(content)
    assert seems in refusal("m.safetensors")


def test_a_missing_path_and_an_empty_folder(refusal, tmp_path):
    assert "does not exist" in refusal("models/absent.safetensors")
    (tmp_path / "empty").mkdir()
    assert "no .safetensors file" in refusal("empty")


def test_a_pickle_is_never_unpickled(refusal, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    (tmp_path / "model").mkdir()
    torch.save(Touches(), tmp_path / "model" / "pytorch_model.bin")
    assert "never unpickles" in refusal("model")
    assert "never unpickles" in refusal("model/pytorch_model.bin")


def test_missing_shards_and_a_missing_index(refusal, tmp_path):
    tiny_model().save_pretrained(tmp_path / "model", max_shard_size="500KB")
    first, second, *_ = sorted((tmp_path / "model").glob("*.safetensors"))
    second.unlink()
    assert second.name in refusal("model")
    (tmp_path / "model" / "model.safetensors.index.json").unlink()
    assert "Fetch the index" in refusal(first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.nan, "NaN"), (-torch.inf, "Inf")])
@pytest.mark.parametrize("name", ["a.weight", "embed.weight"])
def test_a_weight_that_is_not_finite(refusal, tmp_path, dtype, value, word, name):
    tensors = {"a.weight": randn(4, 8).to(dtype), "embed.weight": randn(4, 8).to(dtype)}
    tensors[name][3, 7] = value
    message = refusal(save(tmp_path / "m.safetensors", tensors))
    assert name in message
    assert word in message


def test_a_refused_download_is_bad_input_and_a_failed_one_the_machines_fault():
    refused = OSError("404")
    refused.response = type("Response", (), {"status_code": 404})
    assert isinstance(download_error("a/b", refused), InputError)
    assert isinstance(download_error("a/b", TimeoutError("timed out")), MachineError)
