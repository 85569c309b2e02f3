"""Free memory and cores under each system's limits, and GPUs that torch sees but cannot use."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from ptq_cli.base import devices
from ptq_cli.base.progress import Progress
from ptq_cli.distributed import launch
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.distributed.worker import Worker
from ptq_cli.kernel.choose import choose_backend
from ptq_cli.kernel.reference import TorchBackend

V1_STAT = "inactive_file 7\ntotal_inactive_file 100\ntotal_active_file 50\n"
V2_STAT = "anon 450\ninactive_file 100\nactive_file 50\n"
V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 600, "memory.stat": V1_STAT}
V2 = {"memory.max": 1000, "memory.current": 600, "memory.stat": V2_STAT}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Has 9,216 bytes available, and the given control groups."""

    def set_up(own, folders):
        for name, text in {"_OWN_CGROUPS": own, "_MEMORY_INFO": "MemFree: 1 kB\nMemAvailable:    9 kB\n"}.items():
            (tmp_path / name).write_text(text)
            monkeypatch.setattr(devices, name, tmp_path / name)
        monkeypatch.setattr(devices, "_CGROUP_ROOT", tmp_path)
        for folder, files in folders.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (tmp_path / folder / name).write_text(f"{value}\n")

    return set_up


@pytest.mark.parametrize(
    ("own", "folders", "free"),
    [
        ("0::/", {"": V2}, 550),
        ("0::/", {"": V2 | {"memory.max": "max"}}, 9216),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "max"}}, 550),
        ("0::/", {"": V2 | {"memory.current": 2000}}, 0),
        ("4:memory:/docker/unseen\n0::/", {"memory": V1}, 550),
        ("4:memory:/job\n3:cpu:/", {"memory/job": V1, "memory": V1 | {"memory.limit_in_bytes": 1 << 63}}, 550),
    ],
)
def test_free_memory_is_what_a_containers_limit_leaves(machine, own, folders, free):
    machine(own, folders)
    assert devices.free_memory() == free


def test_other_systems_have_the_free_memory_that_psutil_gives(monkeypatch, tmp_path):
    if devices._MEMORY_INFO.exists():
        monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "absent")
        assert devices.free_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.2)
    monkeypatch.setattr(devices, "_MEMORY_INFO", tmp_path / "absent")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1234))
    assert devices.free_memory() == 1234


@pytest.mark.parametrize(
    ("own", "folders", "cores"),
    [
        ("0::/", {"": {"cpu.max": "200000 100000"}}, 2),
        ("0::/", {"": {"cpu.max": "max 100000"}}, 8),
        ("2:cpu,cpuacct:/", {"cpu": {"cpu.cfs_quota_us": 300, "cpu.cfs_period_us": 100}}, 3),
        ("2:cpu,cpuacct:/", {"cpu": {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100}}, 8),
    ],
)
def test_threads_follow_a_containers_quota(machine, monkeypatch, own, folders, cores):
    machine(own, folders)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    assert devices.default_threads() == cores


@pytest.mark.parametrize("cause", ["no kernel image", "out of memory", "is full"])
def test_a_card_that_cannot_work_gives_the_cpu_unless_it_was_named(ptq, monkeypatch, tiny, cause):
    def ones(count, device=None, real=torch.ones):
        if device and cause != "is full":
            raise RuntimeError(f"CUDA error: {cause}\nCUDA kernel errors might be reported asynchronously")
        return real(count)

    source = tiny()
    monkeypatch.setattr(devices, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(devices, "why_no_gpu", lambda _: None)
    monkeypatch.setattr(devices, "free_gpu_memory", lambda _: 50_000_000)
    monkeypatch.setattr(torch, "ones", ones)
    done = ptq("quantize", source, "--json")
    assert (done.code, done.json["backend"]) == (0, choose_backend("cpu", 1, print).name)
    assert "Running on the CPU" in done.err and cause in " ".join(done.err.split())
    named = ptq("quantize", source, "-o", "named", "--device", "cuda", "--json")
    assert named.code == 3 and cause in named.json["error"]["message"]


def test_all_workers_take_the_cpu_if_one_must(monkeypatch):
    class WithOneOnTheCpu(ProcessGroup):
        def all_gather(self, value):
            return [value, "cpu"] if isinstance(value, str) else [value]

    monkeypatch.setattr(
        "ptq_cli.distributed.worker.choose_backend", lambda name, *_: TorchBackend(name.replace("auto", "cuda:0"))
    )
    assert Worker.of(WithOneOnTheCpu(), 1, "auto", 1, None, None, Progress()).backend.device == "cpu"


@pytest.mark.parametrize("name", ["lo", "lo0", "Loopback Pseudo-Interface 1"])
def test_workers_meet_on_the_loopback_interface_by_any_name(monkeypatch, name):
    interfaces = {"Ethernet": [SimpleNamespace(address="192.0.2.1")], name: [SimpleNamespace(address="127.0.0.1")]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert launch._loopback() == name
