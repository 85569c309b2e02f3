import functools
import gc
import itertools
import json
import os
import shutil
from dataclasses import dataclass

# One thread for each worker and for each process that it starts. The libraries read these as they load.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
# Or each of those processes would compile ptq anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import huggingface_hub.constants
import pytest
import torch
import typer
from support import save, save_tokenizer, tiny_model, weights_of, words

import ptq_cli
from ptq_cli.base.devices import default_threads
from ptq_cli.calibration import duration
from ptq_cli.cli import run

gc.set_threshold(100_000)  # as in ptq's own command: imports make many objects and little garbage


def pytest_xdist_auto_num_workers(config):
    """None for one or two files, which would be done before the workers had started."""
    is_few = len(config.args) <= 2 and all(".py" in argument for argument in config.args)
    return 0 if is_few else min(default_threads(), 8)


def pytest_collection_modifyitems(config, items):
    if not (torch.cuda.is_available() or config.pluginmanager.has_plugin("stand_in_gpu.plugin")):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_core():
    """Makes 1 the default of --threads in this process, since the other cores are the other workers'."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_empty_models():
    """Skips drawing random floats into meta tensors, which hold none: it is most of the time of building a model."""
    draw, floats = torch.Tensor.normal_, (torch.float32, torch.float16, torch.bfloat16)

    def normal_(tensor, *arguments, **options):
        return tensor if tensor.is_meta and tensor.dtype in floats else draw(tensor, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "normal_", normal_)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_estimates():
    """Times a small product for a plan's duration. The usual one would be a twentieth of each calibrated job."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(duration._SIDES, "cpu", 64)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps self-written text and sensitivities out of the user's cache. Downloads stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def require_tools():
    """Skips a test that lacks a program, or fails it in CI."""

    def require(*tools):
        if missing := [tool for tool in tools if not shutil.which(tool)]:
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up(f"needs {' and '.join(missing)}")

    return require


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """ptq's own cache, empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ptq"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model. Tests share it and must not change it."""
    folders = {}

    def folder(family="llama", dtype=torch.float32, **settings):
        key = (family, dtype, repr(settings))
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp(family) / "tiny"
            tiny_model(family, dtype, **settings).save_pretrained(folders[key])
            save_tokenizer(folders[key])
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    """A recipe's `calibration` keys, for the tiny models."""
    path = tmp_path_factory.mktemp("data") / "words.txt"
    path.write_text("\n".join(words(31, seed) for seed in range(40)))
    return {"data": str(path), "samples": 8, "seq_len": 32, "self_written": 0}


@pytest.fixture
def quantized(tmp_path):
    """Quantizes a source, or a dict of tensors, by recipe keys and returns the new folder."""
    numbers = itertools.count()

    def folder(source, **keys):
        number = next(numbers)
        if isinstance(source, dict):
            source = save(tmp_path / f"source{number}" / "bare.safetensors", source)
        ptq_cli.quantize(source, tmp_path / f"quantized{number}", ptq_cli.Recipe(**keys), device="cpu")
        return tmp_path / f"quantized{number}"

    return folder


@pytest.fixture
def round_trip(quantized):
    """One matrix through the files and back, in float32."""
    return lambda weight, **keys: weights_of(quantized({"proj.weight": weight}, **keys))["proj.weight"]


@pytest.fixture
def planned(tmp_path):
    def plan(source, **keys):
        if isinstance(source, dict):
            source = save(tmp_path / "planned" / "bare.safetensors", source)
        document = ptq_cli.quantize(source, tmp_path / "unwritten", ptq_cli.Recipe(**keys), dry_run=True)
        return {key: value for key, value in document.items() if key != "estimated_seconds"}  # which is timed

    return plan


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


# Building the parser takes longer than most commands do.
parser_of = functools.cache(typer.main.get_command)


@pytest.fixture
def ptq(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder, at 80 columns."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(typer.main, "get_command", parser_of)

    def command(*arguments):
        capsys.readouterr()
        return Finished(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return command
