"""Damaged and oversized files get one of ptq's own errors, quickly and in bounded memory."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ptq_cli
from ptq_cli import InputError, Recipe
from ptq_cli.base import limits

SOURCE = Path(__file__).with_name("frozen") / "source"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz") / "release"
    rules = [{"match": "*.o_proj", "scheme": "nvfp4a16"}, {"match": "*.down_proj", "scheme": "fp8-dynamic"}]
    ptq_cli.quantize(SOURCE, folder, Recipe(scheme="w4a16", asymmetric=True, rules=rules), max_shard_size=8000)
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize("reader", ["header", "index", "manifest", "config", "recipe"])
def test_no_traceback_and_no_hang(tmp_path, release, reader):
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), SOURCE, release, tmp_path, reader, "100"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout).keys() == {"accepted", "refused"}


def test_headers_past_a_limit_are_refused(monkeypatch, tmp_path):
    (tmp_path / "a.safetensors").write_bytes((limits.HEADER_BYTES + 1).to_bytes(8, "little") + b"{}")
    with pytest.raises(InputError, match="the limit is 100,000,000"):
        ptq_cli.inspect(tmp_path / "a.safetensors")
    monkeypatch.setattr(limits, "TENSORS", 5)
    with pytest.raises(InputError, match="more than 5 tensors"):
        ptq_cli.inspect(SOURCE)


def test_an_index_cannot_point_outside_but_its_shards_may_be_links(tmp_path, release):
    (tmp_path / "snapshot").mkdir()
    for path in shutil.copytree(release, tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(Path("..", "blobs", path.name))
    assert ptq_cli.verify(tmp_path / "snapshot")["passed"]
    index = tmp_path / "blobs" / "model.safetensors.index.json"
    text = index.read_text()
    for outside in ("../blobs/", f"{release}/", "..\\\\blobs\\\\", "C:"):
        index.write_text(text.replace('"model-', f'"{outside}model-'))
        with pytest.raises(InputError, match="points outside its folder"):
            ptq_cli.inspect(tmp_path / "snapshot")
