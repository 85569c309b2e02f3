import itertools
import json
from dataclasses import dataclass

import pytest
import torch
from support import save, save_tokenizer, tiny_model, weights_of, words

import ptq_cli
from ptq_cli.cli import run


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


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
    return {"data": str(path), "samples": 8, "seq_len": 32}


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
        return ptq_cli.quantize(source, tmp_path / "unwritten", ptq_cli.Recipe(**keys), dry_run=True)

    return plan


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def ptq(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder, at 80 columns."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def command(*arguments):
        capsys.readouterr()
        return Finished(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return command
