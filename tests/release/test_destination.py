"""The output folder appears whole or not at all, and harms nothing that was there."""

import errno
import hashlib
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support import read_json

from ptq_cli.checkpoint.shards import ShardWriter


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_force_replaces_only_a_release(ptq, tmp_path, tiny):
    assert ptq("quantize", tiny()).code == 0
    first = contents(tmp_path / "tiny-w8a16")
    refused = ptq("quantize", tiny())
    assert (refused.code, "--force" in refused.err, contents(tmp_path / "tiny-w8a16")) == (2, True, first)
    assert ptq("quantize", tiny(), "--method", "minmax", "--force").code == 0
    assert contents(tmp_path / "tiny-w8a16") != first

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.tex").write_text("years of work")
    for output in ("mine", "mine/thesis.tex", "mine/thesis.tex/below"):
        assert ptq("quantize", tiny(), "-o", output, "--force").code == 2
    assert contents(tmp_path / "mine") == {"thesis.tex": b"years of work"}
    assert sorted(os.listdir(tmp_path)) == ["mine", "tiny-w8a16"]  # noqa: PTH208


def test_the_source_is_never_overwritten(ptq, tmp_path, tiny):
    ptq("quantize", tiny(), "-o", "release")
    source = shutil.copytree(tiny(), tmp_path / "release" / "source")
    (tmp_path / "link").symlink_to(source)
    for output in (source, "link", "release", "release/source/../source"):
        result = ptq("quantize", source, "-o", output, "--force")
        assert (result.code, "holds the source" in result.err) == (2, True)
    assert contents(source) == contents(tiny())


def test_the_current_folder_is_filled_in_place(ptq, tiny):
    assert ptq("quantize", tiny(), "-o", ".").code == 0
    assert ptq("quantize", tiny(), "-o", ".", "--force", "--scheme", "w4a16").code == 0
    assert read_json(Path("ptq_manifest.json"))["recipe"]["scheme"] == "w4a16"
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("failure", "code"),
    [(OSError(errno.ENOSPC, "No space left on device"), 3), (MemoryError(), 3), (KeyboardInterrupt(), 130)],
    ids=repr,
)
def test_a_failure_midway_leaves_the_old_release_and_nothing_else(ptq, monkeypatch, tmp_path, tiny, failure, code):
    ptq("quantize", tiny(), "-o", "out")
    before = contents(tmp_path)

    def fail(*_):
        raise failure

    monkeypatch.setattr(ShardWriter, "write", fail)
    assert ptq("quantize", tiny(), "-o", "out", "--force").code == code
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, where not even root can write")
def test_an_unwritable_destination(ptq, tiny):
    result = ptq("quantize", tiny(), "-o", "/proc/ptq-output")
    assert (result.code, "Cannot write /proc/ptq-output" in result.err) == (3, True)


def test_sigterm_before_any_work_is_done_leaves_nothing(tmp_path, tiny):
    slow = "import time, ptq_cli.cli as c, ptq_cli.pipeline.units as u; "
    slow += "u.quantize_unit = lambda *_: time.sleep(0.5); c.main()"
    command = [sys.executable, "-c", slow, "quantize", tiny(), "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Quantizing")
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert not list(tmp_path.iterdir())


def test_two_processes_write_the_same_bytes_with_modes_from_the_umask(tmp_path, tiny):
    for threads, umask in (("1", 0o022), ("6", 0o007)):
        command = [sys.executable, "-m", "ptq_cli", "quantize", tiny(), "--scheme", "w4a16", "--threads", threads]
        subprocess.run([*command, "-o", tmp_path / threads], check=True, umask=umask, capture_output=True)
        assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / threads).iterdir()} == {0o666 & ~umask}
        assert stat.S_IMODE((tmp_path / threads).stat().st_mode) == 0o777 & ~umask
    assert contents(tmp_path / "1") == contents(tmp_path / "6")


def test_other_files_are_carried_over_and_hashed(tmp_path, tiny, quantized):
    source = shutil.copytree(tiny(), tmp_path / "model")
    carried = ["LICENSE", "chat_template.jinja", "preprocessor_config.json", "custom_generate/generate.py"]
    left = [".git/HEAD", "pytorch_model.bin", "onnx/model.onnx", "tf_model.h5"]
    for name in carried + left:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(f"raise SystemExit({name!r})\r\n\xff".encode("latin-1"))
    folder = quantized(source)
    written, manifest = contents(folder), read_json(folder / "ptq_manifest.json")
    assert all(written[name] == (source / name).read_bytes() for name in carried)
    assert not written.keys() & set(left)
    assert str(tmp_path).encode() not in written.pop("ptq_manifest.json")
    for records, files in ((manifest["files"], written), (manifest["source"]["files"], contents(source))):
        assert all(record["sha256"] == hashlib.sha256(files[name]).hexdigest() for name, record in records.items())
    assert manifest["files"].keys() == written.keys()
    assert manifest["source"]["files"].keys() == {"model.safetensors", "config.json"}
