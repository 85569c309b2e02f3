"""After any interruption, the same command ends with the bytes of an unbroken run."""

import errno
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from processes import Forked
from safetensors.torch import load_file
from support import save, save_inputs, tiny_model

import ptq_cli
from ptq_cli import InputError, MachineError, Recipe
from ptq_cli.base.progress import Progress
from ptq_cli.release import writer
from ptq_cli.release.journal import Journal

SMALLER = {"mixtral": {"num_local_experts": 2, "intermediate_size": 128}, "llama": {"intermediate_size": 128}}
FULL = OSError(errno.ENOSPC, "No space left on device")


class Log(Progress):
    def __init__(self):
        self.text = ""

    def warn(self, message):
        self.text += message


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def job(monkeypatch, tmp_path):
    """Runs into `out`, and with `stop` fails once that many pieces are done. Returns what the run said."""

    def run(source, keys, stop=None, failure=FULL, output="out", **options):
        add, count, log = Journal.add, itertools.count(1), Log()

        def failing(journal, entry):
            add(journal, entry)
            if next(count) == stop:
                raise failure

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add", failing)
            arguments = source, tmp_path / output, Recipe(**keys)
            options |= {"device": "cpu", "threads": 1, "progress": log}
            if stop is None:
                ptq_cli.quantize(*arguments, **options)
            else:
                with pytest.raises((MachineError, KeyboardInterrupt)):
                    ptq_cli.quantize(*arguments, **options)
        return log.text

    return run


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.xdist_group("forks")
def test_twenty_kills_at_random_moments(tmp_path, tiny, calibration):
    keys = {"scheme": "w8a8-static", "transforms": [{"kind": "smooth", "strength": 0.5}]}
    keys |= {"rounding": {"refinements": 0}, "calibration": calibration | {"samples": 4, "batch_size": 2}}
    source = tiny(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    killer = Forked(Path(__file__).with_name("killer.py"), source, tmp_path, json.dumps(keys), 20)
    code, _, err = killer.finish(timeout=300)
    assert code == 0, err
    assert re.search(r"has written [1-9]\d* of 14 layers", (tmp_path / "log").read_text())


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"scheme": "nvfp4a16", "calibration": None}),
        ("llama", {"scheme": "fp8", "method": "smoothquant", "kv_cache": "fp8"}),
        ("llama", {"scheme": "nvfp4", "kv_cache": "fp8", "transforms": [{"kind": "hadamard"}]}),
        ("gpt2", {"scheme": "w4a16", "transforms": [{"kind": "equalize", "strength": 0.3}]}),
        ("bert", {"scheme": "w8a8-static", "method": "gptq"}),
        ("mixtral", {"scheme": "w4a16", "transforms": [{"kind": "smooth", "strength": 0.5}]}),
    ],
    ids=str,
)
def test_a_run_carries_on_from_its_last_piece(tmp_path, tiny, job, calibration, family, keys):
    source, keys = tiny(family, torch.bfloat16, **SMALLER.get(family, {})), {"calibration": calibration} | keys
    job(source, keys, output="unbroken")
    job(source, keys, stop=1, failure=KeyboardInterrupt())
    assert not (tmp_path / "out").exists()
    assert re.search(r"has written ([1-7]|10) of", job(source, keys, stop=1))
    assert "Resuming" in job(source, keys)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert not list(tmp_path.glob(".ptq*"))


def test_finished_layers_are_not_done_again(monkeypatch, tiny, job, calibration):
    job(tiny(), keys := {"calibration": calibration}, stop=1)
    solved = []
    write = writer.write_layer
    monkeypatch.setattr(writer, "write_layer", lambda *a: solved.append(a[0].layer.name) or write(*a))
    job(tiny(), keys)
    assert [name.split(".")[2] for name in solved] == ["1"] * 7


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_damaged_work_file_costs_only_time(tmp_path, tiny, job, calibration, calibrated):
    keys, options = {"calibration": calibration if calibrated else None}, {"max_shard_size": 250_000}
    job(tiny(), keys, output="unbroken", **options)
    job(tiny(), keys, stop=2 if calibrated else 9, **options)
    (work,) = tmp_path.glob(".ptq*")
    undamaged = work.rename(tmp_path / "undamaged")
    files = ["journal", "new/model-00001-of-00002.safetensors"]
    for file, damage in [(None, None), *itertools.product(files, ["truncated", "lost", "overwritten"])]:
        shutil.copytree(undamaged, work)
        if damage == "lost":
            (work / file).unlink()
        elif damage:
            half = len(content := (work / file).read_bytes()) // 2
            (work / file).write_bytes(content[:half] + (b"x" * half if damage == "overwritten" else b""))
        said = job(tiny(), keys, **options)
        assert damage or "Resuming" in said, "a copy of the work has to serve as the work itself does"
        assert contents(tmp_path / "out") == contents(tmp_path / "unbroken"), (file, damage)
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize("changed", ["the source", "the recipe", "the calibration data"])
def test_changed_inputs_start_afresh_and_say_so(tmp_path, tiny, job, changed):
    source = shutil.copytree(tiny(num_hidden_layers=1), tmp_path / "model")
    data = save_inputs(tmp_path / "inputs.safetensors", tiny_model())
    job(source, keys := {"calibration": {"data": str(data)}}, stop=1)
    if changed == "the recipe":
        keys |= {"rounding": {"damping": 2}}
    else:
        path = data if "data" in changed else source / "model.safetensors"
        status, tensors = path.stat(), {name: tensor.flip(0) for name, tensor in load_file(path).items()}
        os.utime(save(path, tensors), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert f"Starting afresh: since the unfinished run, there is a change in {changed}." == job(source, keys)
    job(source, keys, output="unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_a_log_beside_the_source_is_no_change(tmp_path, tiny, job):
    source = shutil.copytree(tiny(), tmp_path / "model")
    with pytest.raises(ptq_cli.CheckError):
        job(source, {"gates": {"min_sqnr": 99}})
    (source / "nohup.out").write_text("a line")
    assert "has written everything" in job(source, {})
    job(source, {}, output="unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_a_second_run_at_the_same_folder_is_refused_and_harms_nothing(tmp_path, tiny, job):
    refusals = []

    class Meddling(Progress):
        def advance(self, steps):
            with pytest.raises(InputError, match="Another ptq run is writing") as refusal:
                job(tiny(), {"scheme": "w2a16"})
            refusals.append(refusal)

    ptq_cli.quantize(tiny(), tmp_path / "out", progress=Meddling())
    assert refusals
    job(tiny(), {}, output="unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_swap_that_dies_at_any_rename_loses_neither_release(monkeypatch, tmp_path, tiny, job, in_place):
    job(tiny(), {"scheme": "w4a16"}, output="unbroken")
    job(tiny(), {}, output="before")
    out, rename = tmp_path / "out", Path.rename
    for last in itertools.count():
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(out, ignore_errors=True)
        monkeypatch.chdir(
            shutil.copytree(tmp_path / "before", out) if in_place else shutil.copytree(tmp_path / "before", out).parent
        )
        count = itertools.count()

        def dying(path, goal, count=count, last=last):
            # From that rename on, none works: not even to clean up.
            if next(count) >= last:
                raise KeyboardInterrupt
            return rename(path, goal)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", dying)
            try:
                job(tiny(), {"scheme": "w4a16"}, force=True)
                break
            except KeyboardInterrupt:
                pass
        if (out / "ptq_manifest.json").exists():
            assert contents(out) in (contents(tmp_path / "before"), contents(tmp_path / "unbroken"))
        job(tiny(), {"scheme": "w4a16"}, force=True)
        assert contents(out) == contents(tmp_path / "unbroken")
        assert not list(tmp_path.rglob(".ptq*"))
    assert last >= 3


def test_every_file_is_synced_before_the_folder_appears(monkeypatch, tmp_path, tiny, job):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda file: (tmp_path / "out").exists() or synced.add(os.fstat(file).st_ino))
    job(tiny(), {})
    assert synced >= {path.stat().st_ino for path in (tmp_path / "out", *(tmp_path / "out").iterdir())}


def test_disk_and_memory_are_checked_while_planning(ptq, monkeypatch, tmp_path, tiny):
    needs = ptq("quantize", tiny(), "--dry-run", "--json").json["needs"]
    assert ptq("quantize", tiny(), "-o", "out").code == 0
    assert 0.9 < needs["disk_bytes"] / sum(map(len, contents(tmp_path / "out").values())) <= 1
    usage = shutil.disk_usage(tmp_path)._replace(free=needs["disk_bytes"] - 1)
    for name, little, word in (
        ("shutil.disk_usage", usage, "of disk"),
        ("ptq_cli.plan.resources.free_memory", 9, "of memory"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(name, lambda *_, little=little: little)
            result = ptq("quantize", tiny())
            assert (result.code, word in result.err, "Quantizing" in result.err) == (3, True, False)
            assert word in ptq("quantize", tiny(), "--dry-run").err
