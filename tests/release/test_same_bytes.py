"""A result depends on the source, the data and the recipe: never on what is free, what is cached, or a kill."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import read_json, save, save_inputs, tiny_model

import ptq_cli
from ptq_cli import InputError, MachineError, Recipe
from ptq_cli.base.progress import Progress
from ptq_cli.release.journal import Journal

FROZEN = Path(__file__).parents[1] / "frozen"
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


class Log(Progress):
    def __init__(self):
        self.text = ""

    def warn(self, message):
        self.text += message

    tell = warn


@pytest.fixture
def run(monkeypatch, tmp_path, cache):
    """Gives the result's hashes and what the run said. With `stop`, it is killed once that many pieces are done."""

    def run(source, keys, output="out", stop=None, **options):
        add, log, done = Journal.add, Log(), []

        def dying(journal, entry):
            add(journal, entry)
            done.append(entry)
            if len(done) == stop:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add", dying)
            try:
                ptq_cli.quantize(source, tmp_path / output, Recipe(**keys), device="cpu", progress=log, **options)
            except KeyboardInterrupt:
                return None, log.text
        assert stop is None
        return read_json(tmp_path / output / "ptq_manifest.json")["files"], log.text

    return run


def pruned(source, folder):
    """A copy that differs only in the first rows of its matrices."""
    tensors = load_file(source / "model.safetensors")
    for tensor in (each for name, each in tensors.items() if "proj" in name):
        tensor[:4] = 0
    return save(shutil.copytree(source, folder) / "model.safetensors", tensors).parent


def test_an_edited_model_gets_no_text_or_sensitivities_of_the_other(tmp_path, cache, run, tiny, calibration):
    keys = {"method": "mse", "budget": {"bits_per_weight": 4.5}, "calibration": calibration | {"self_written": 1}}
    run(tiny(**SMALL), keys, "first")
    assert "Reusing" in run(tiny(**SMALL), keys, "again")[1]
    before = set(cache.iterdir())
    assert "Reusing" not in run(pruned(tiny(**SMALL), tmp_path / "pruned"), keys)[1]
    assert sorted(path.name.partition("-")[0] for path in set(cache.iterdir()) - before) == ["sensitivity", "text"]


@pytest.mark.parametrize("change", ["template", "shape"])
def test_other_self_written_text_is_measured_again(tmp_path, run, tiny, change):
    source = shutil.copytree(tiny(**SMALL), tmp_path / "model")
    keys = {"budget": {"bits_per_weight": 4.5}, "calibration": {"data": "self", "samples": 4, "seq_len": 32}}
    run(source, keys, stop=1)
    if change == "template":
        (source / "chat_template.jinja").write_text("w7 w8 {{ messages[0].content }}")
    else:
        keys["calibration"] |= {"samples": 8, "seq_len": 16}
    said = run(source, keys)[1]
    assert ("Reusing" in said, "Resuming" in said, "the calibration data" in said) == (False, False, True)


def test_a_changed_module_beside_the_factory_starts_afresh(tmp_path, monkeypatch, run):
    monkeypatch.setattr("sys.path", [*sys.path])
    layers = "from torch import nn\nbuild = lambda: nn.Sequential(nn.Linear(32, 32), nn.{}(), nn.Linear(32, 32))"
    (tmp_path / "neighbour_layers.py").write_text(layers.format("ReLU"))
    (tmp_path / "factory.py").write_text("import neighbour_layers\ndef build(): return neighbour_layers.build()")
    exec(layers.format("ReLU"), scope := {})
    source = save(tmp_path / "net" / "net.safetensors", scope["build"]().state_dict())
    keys = {"calibration": {"data": str(save(tmp_path / "x.safetensors", {"x": torch.randn(16, 32)}))}}
    run(source, keys, stop=1, model_factory=f"{tmp_path}/factory.py:build")
    (tmp_path / "neighbour_layers.py").write_text(layers.format("GELU"))
    assert "a change in your Python files" in run(source, keys, model_factory=f"{tmp_path}/factory.py:build")[1]


def test_little_memory_never_drops_the_text(monkeypatch, run, tiny, calibration):
    source, keys = tiny(**SMALL), {"calibration": calibration | {"self_written": 0.5}}
    with monkeypatch.context() as patch:
        patch.setattr("ptq_cli.calibration.data.free_memory", lambda: 1000)
        with pytest.raises(MachineError, match="--self-written 0"):
            run(source, keys)
    monkeypatch.setattr("ptq_cli.calibration.generate.SelfGeneratedSamples.model_bytes", 10**9)
    with pytest.raises(MachineError, match=r"limit of --max-memory.*--self-written 0"):
        run(source, keys, max_memory=640_000_000)
    run(source, keys, stop=1)
    files, said = run(source, keys, max_memory=640_000_000, activation_memory=0)
    assert "Resuming" in said
    assert files == run(source, keys, "unbroken")[0]


def test_a_small_temporary_disk_stops_the_plan_and_loses_nothing(
    monkeypatch, tmp_path, run, tiny, planned, calibration
):
    source, keys, usage = tiny(**SMALL), {"calibration": calibration}, shutil.disk_usage
    run(source, keys, stop=1)
    with monkeypatch.context() as patch:
        free = planned(source, **keys)["needs"]["temporary_disk_bytes"] - 1
        scratch = Path(tempfile.gettempdir())
        patch.setattr(shutil, "disk_usage", lambda at: usage(at)._replace(free=free) if at == scratch else usage(at))
        assert "TMPDIR" in str(planned(source, **keys)["notes"])
        with pytest.raises(MachineError, match=r"TMPDIR.*--effort fast"):
            run(source, keys)
    files, said = run(source, keys)
    assert ("Resuming" in said, files) == (True, run(source, keys, "unbroken")[0])


@pytest.mark.parametrize("shares", [(0, 0), (0, 1), (1, 0)])
def test_a_run_resumes_whatever_the_page_cache_holds(monkeypatch, run, tiny, shares):
    monkeypatch.setattr("ptq_cli.plan.resources._CACHED_SHARE", shares[0])
    run(tiny(**SMALL), {}, stop=3)
    monkeypatch.setattr("ptq_cli.plan.resources._CACHED_SHARE", shares[1])
    files, said = run(tiny(**SMALL), {})
    assert ("Resuming" in said, files) == (True, run(tiny(**SMALL), {}, "unbroken")[0])


@pytest.mark.parametrize(
    "keys",
    [
        *({"scheme": name, "target": "ptq"} for name in ("Q4_K", "Q2_K", "Q5_1", "Q6_K", "IQ4_XS")),
        {"scheme": "w4a16", "method": "hqq", "rounding": {"kind": "gptq"}},
        {"scheme": "w4a16", "method": "adaptive", "rounding": {"kind": "gptq"}},
        {"scheme": "mxfp4a16"},
    ],
    ids=str,
)
def test_resumed_blocks_compute_as_solved_ones_did(tmp_path, run, tiny, keys):
    data = {"data": str(save_inputs(tmp_path / "inputs.safetensors", tiny_model()))}
    keys = {"rounding": {"row_blocks": 1, "refinements": 1}} | keys | {"calibration": data}
    run(tiny(**WIDE), keys, stop=1)
    files, said = run(tiny(**WIDE), keys)
    assert ("Resuming" in said, files) == (True, run(tiny(**WIDE), keys, "unbroken")[0])


def test_sensitivities_that_an_earlier_release_stored_still_serve(tmp_path, planned):
    budget = {"bits_per_weight": 5, "sensitivity": str(FROZEN / "v1" / "sensitivities.bin")}
    assert planned(FROZEN / "source", budget=budget)["budget"]["basis"] == "calibration"
    tensors = {name: -each for name, each in load_file(FROZEN / "source" / "model.safetensors").items()}
    other = save(shutil.copytree(FROZEN / "source", tmp_path / "other") / "model.safetensors", tensors)
    with pytest.raises(InputError, match="another model"):
        planned(other, budget=budget)
