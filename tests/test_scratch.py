"""Temporary folders after kill -9."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import randn

from ptq_cli.base import locks
from ptq_cli.base.scratch import Scratch, remove_abandoned


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_the_next_run_removes_a_killed_runs_folder_and_no_other(tmp_path, temporary, quantized):
    (model := tmp_path / "model").mkdir()
    (model / "tokenizer.json").write_text("{}")
    code = "from ptq_cli.base.scratch import Scratch; held = Scratch(); print(held.folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(temporary)}}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as other:
        theirs, ours = Path(other.stdout.readline().strip()), Scratch()
        (theirs / "link").symlink_to(model)
        remove_abandoned()
        assert (theirs / "link").exists()
        other.kill()
    quantized({"proj.weight": randn(8, 32)})
    assert list(temporary.iterdir()) == [ours.folder.parent]
    assert (model / "tokenizer.json").exists()
    del ours
    assert not list(temporary.iterdir())


def test_nothing_is_removed_where_there_are_no_locks(temporary, monkeypatch):
    monkeypatch.setattr(locks, "_lock", lambda _: True)
    live = Scratch()
    remove_abandoned()
    assert live.folder.exists()
