"""Several processes, on gloo, against one."""

import json
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from processes import Forked, Fresh
from safetensors.torch import load_file
from support import NARROW, randn, save

import ptq_cli

PTQ = ["-m", "ptq_cli"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
DATA_FREE = {
    "w4a16": ("llama", {"scheme": "w4a16", "bias_bits": 8}),
    "rotated-nvfp4": ("llama", {"scheme": "nvfp4a16", "transforms": [{"kind": "hadamard"}]}),
    "experts": ("mixtral", {"scheme": "w3a16"}),
}
CALIBRATED = {
    "observed": ("llama", {"scheme": "w8a8-static", "method": "smoothquant", "kv_cache": "fp8"}),
    "realign": ("llama", {"scheme": "w3a16"}),
    "nvfp4": ("llama", {"scheme": "nvfp4", "method": "gptq"}),
    "tiles": ("llama", {"scheme": "fp8-block", "method": "awq"}),
    "distill": ("llama", {"scheme": "w3a16", "method": "distill", "calibration": {"self_written": 0.5}}),
    "equalized": ("llama", {"scheme": "w3a16", "transforms": [{"kind": "equalize"}], "calibration": {"batch_size": 1}}),
    "averaged": ("llama", {"scheme": "w8a8-static", "method": "gptq", "activations": {"strategy": "moving_average"}}),
    "routed": ("qwen3_moe", {"scheme": "w3a16", "calibration": {"samples": 20}}),
    "budget": ("llama", {"budget": {"bits_per_weight": 3.6, "schemes": ["w3a16", "w4a16"]}}),
    "one-batch": ("llama", {"scheme": "w3a16", "calibration": {"samples": 1}}),
}
IN_SLABS, WIDE = ("realign", "nvfp4"), {"intermediate_size": 640}
IN_ONE_BLOCK = ("nvfp4", "tiles", "distill", "equalized", "averaged", "budget", "one-batch")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.xdist_group("forks"),
]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def by_three(tmp_path_factory, tiny, calibration):
    folder = tmp_path_factory.mktemp("workers")
    jobs = {name: (str(tiny(family)), keys) for name, (family, keys) in DATA_FREE.items()}
    for name, (family, keys) in CALIBRATED.items():
        data = calibration | {"samples": 16, "batch_size": 2} | keys.get("calibration", {})
        widths = {} if name == "tiles" else NARROW | (WIDE if name in IN_SLABS else {})
        source = tiny(family, num_hidden_layers=1 if name in IN_ONE_BLOCK else 2, **widths)
        jobs[name] = str(source), keys | {"calibration": data}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    code, _, err = Forked(Path(__file__).with_name("three_workers.py"), folder, **LOOPBACK).finish(timeout=450)
    assert code == 0, err
    return {name: (folder / name, *job) for name, job in jobs.items()}


@pytest.mark.parametrize("name", DATA_FREE)
def test_without_data_every_byte_is_the_same(by_three, quantized, name):
    folder, source, keys = by_three[name]
    assert contents(folder) == contents(quantized(source, **keys))


@pytest.mark.parametrize("name", CALIBRATED)
def test_with_data_every_byte_is_the_same(by_three, tmp_path, name):
    folder, source, keys = by_three[name]
    ptq_cli.verify(folder, against=source)
    ptq_cli.quantize(source, tmp_path / "alone", ptq_cli.Recipe(**keys), device="cpu", threads=1)
    assert contents(folder) == contents(tmp_path / "alone")


def test_more_workers_than_work(tmp_path, quantized):
    source = save(tmp_path / "bare.safetensors", {"a.weight": randn(8, 8)})
    code, out, err = Forked(*PTQ, "quantize", source, "-o", tmp_path / "out", "--workers", 3, "--json").finish()
    assert (code, json.loads(out)["summary"]["quantized_tensors"]) == (0, 1), err
    assert contents(tmp_path / "out") == contents(quantized(source))


def test_workers_go_on_with_a_ladder_after_a_size_fails(tmp_path, tiny, calibration):
    flags = ["--scheme", "w2a16,w8a16", "--calib", calibration["data"], "--samples", 8, "--self-written", 0]
    command = "quantize", tiny(), *flags, "--min-sqnr", 25, "-o", tmp_path / "out", "--workers", 2
    code, _, err = Forked(*PTQ, *command).finish()
    assert code == 1 and "w2a16 min_sqnr failed" in err
    assert [each.name for each in (tmp_path / "out").glob("tiny-*")] == ["tiny-w8a16"]


def test_a_dry_run_plans_for_the_workers_that_it_does_not_start(ptq, tmp_path):
    source = save(tmp_path / "bare.safetensors", {"a.weight": randn(8, 8)})
    command = ["quantize", source, "--dry-run", "--max-memory", "200MB"]
    assert ptq(*command).code == 0
    refused = ptq(*command, "--workers", 2)  # each imports torch
    assert (refused.code, "--max-memory is 200" in refused.err) == (2, True), refused.err


def test_one_workers_bad_input_is_the_jobs(tmp_path):
    source = save(tmp_path / "bare.safetensors", {"a.weight": randn(8, 8), "b.weight": torch.full((8, 8), torch.nan)})
    code, _, err = Forked(*PTQ, "quantize", source, "-o", tmp_path / "out", "--workers", 2).finish()
    assert (code, "Worker 1: 'b.weight'" in err) == (2, True), err
    assert [path.name for path in tmp_path.iterdir()] == ["bare.safetensors"]


def nodes(*commands, kinds=(Forked, Forked)):
    """Each in the environment that torchrun gives the one worker of a machine."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return [kinds[rank](*each, RANK=str(rank), **shared, **LOOPBACK) for rank, each in enumerate(commands)]


def test_workers_with_other_inputs_are_refused(tmp_path, tiny):
    other = shutil.copytree(tiny(), tmp_path / "other")
    save(other / "model.safetensors", {name: each * 2 for name, each in load_file(other / "model.safetensors").items()})
    command = [*PTQ, "quantize", "-o", tmp_path / "out"]
    for code, _, err in map(Forked.finish, nodes([*command, tiny()], [*command, other, "--scheme", "w4a16"])):
        assert (code, "differ in the source, the recipe" in err) == (2, True), err
    for code, _, err in map(
        Forked.finish, nodes([*command, tiny()], [*command, tiny(), "-o", tmp_path / "elsewhere" / "out"])
    ):
        assert (code, "one shared file system" in err) == (2, True), err


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_worker_fails_the_job_and_the_rerun_resumes(tmp_path, tiny, quantized, victim):
    def slowly(rank):
        """The command, in a process that dies or dawdles once it has recorded a unit."""
        after = "os.kill(os.getpid(), 9)" if rank == victim else "time.sleep(1)"
        code = "import os, time, ptq_cli.cli as c, ptq_cli.release.journal as j; add = j.Journal.add\n"
        (script := tmp_path / f"{rank}.py").write_text(f"{code}j.Journal.add = lambda *a: (add(*a), {after}); c.main()")
        return [script, *arguments]

    arguments = ["quantize", tiny(num_hidden_layers=20), "-o", tmp_path / "out"]
    # Only a fresh interpreter shows that the survivor does not hang as it exits.
    running = nodes(*map(slowly, range(2)), kinds=[Forked if rank == victim else Fresh for rank in range(2)])
    assert running[victim].finish()[0] == -signal.SIGKILL
    code, _, err = running[1 - victim].finish()
    assert (code, "A worker has died" in err) == (3, True), err
    done = sum(len(path.read_text().splitlines()) for path in tmp_path.glob(".ptq*/journal*"))
    assert 0 < done < 20, "the survivor went on through its 70 layers"
    assert not (tmp_path / "out").exists()

    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    rerun = Forked(*torchrun, *PTQ, *arguments, **LOOPBACK) if victim else Fresh(*PTQ, *arguments)
    code, out, err = rerun.finish()
    assert (code, "Resuming" in err, out.count("Wrote")) == (0, True, 1), err
    assert contents(tmp_path / "out") == contents(quantized(tiny(num_hidden_layers=20)))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_on_nccl(tmp_path, tiny, quantized, calibration):
    flags = ["--calib", calibration["data"], "--seq-len", 32, "--scheme", "w3a16", "--device", "cuda", "--json"]
    for workers in (1, 2):
        command = [*PTQ, "quantize", tiny(), "-o", tmp_path / str(workers), *flags, "--workers", workers]
        code, out, err = Fresh(*command).finish()
        assert (code, json.loads(out)["backend"]) == (0, "cuda"), err
    assert contents(tmp_path / "2") == contents(tmp_path / "1")
