"""The CUDA kernels under the oldest and the newest NVRTC that a supported torch pins."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("kernel-builds")
HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=["oldest", "newest"])
def pinned(request, stand_in_driver, tmp_path_factory):
    """The versions that are pinned, and what cuda_host/pinned.py finds with them on a card newer than any."""
    if "PTQ_PINNED_NVRTC" not in os.environ:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs PTQ_PINNED_NVRTC, as .ci/run sets it")
    folder = Path(os.environ["PTQ_PINNED_NVRTC"], request.param)
    variables = {
        "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        "STAND_IN_CAPABILITY": "990",
    }
    capability = {"oldest": "80", "newest": "990"}[request.param]
    command = [sys.executable, HERE / "cuda_host" / "pinned.py", folder, stand_in_driver("cuda-host"), capability]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pins = (HERE / "nvrtc_pins" / f"{request.param}.txt").read_text()
    return re.findall(r"==(\S+)", pins), json.loads(done.stdout)


def test_the_pinned_versions_are_the_ones_loaded(pinned):
    (nvrtc, bindings), found = pinned
    assert found["versions"] == [nvrtc.rpartition(".")[0], bindings]


def test_it_compiles_without_spills(pinned):
    for architecture, log in pinned[1]["logs"].items():
        assert all(
            f"'{kernel}' for '{architecture}'" in log for kernel in ("quantize_error", "sweep", "search_vectors")
        )
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
        frames = dict(re.findall(r"properties for (\w+)\n.*?(\d+) bytes stack frame", log))
        assert int(frames.pop("search_vectors")) <= 512  # a group's values and levels
        assert set(frames.values()) == {"0"}
        assert "warning" not in log


def test_a_newer_card_loads_ptx_and_launches_through_those_bindings(pinned):
    found = pinned[1]
    too_old, known, newer = found["architectures"]
    assert ("the GPU is sm_35" in too_old, known, newer) in [(True, "sm_90", f"compute_{n}") for n in (90, 121)]
    assert re.findall(r"\.entry (\w+)", found["ptx"]) == ["quantize_error", "sweep", "search_vectors"]
    # The driver may fuse a multiply and an add only if they name no rounding.
    assert set(re.findall(r"\b(?:mul|add|sub)(\.\w+)?\.f32", found["ptx"])) == {".rn"}
    assert found["mismatch"] is None
