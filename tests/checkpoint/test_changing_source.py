"""A source that is written to while ptq reads it."""

import os
import shutil

import pytest
from processes import Forked
from safetensors.torch import load_file
from support import randn, save, tiny_model

import ptq_cli
from ptq_cli import InputError, Recipe
from ptq_cli.base.progress import Progress
from ptq_cli.pipeline.export import export
from ptq_cli.release import destination


def rewrite(path):
    """In place, keeping the size and the modification time, as `cp -p` can."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\x80\x3f")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path):
    save(path.with_name("new"), {name: 2 * tensor for name, tensor in load_file(path).items()}).replace(path)


def append_space(path):
    path.write_text(path.read_text() + " ")


class Meanwhile(Progress):
    def __init__(self, change, path):
        self.pending = [lambda: change(path)]

    def advance(self, steps):
        while self.pending:
            self.pending.pop()()


@pytest.fixture
def source(tmp_path, tiny):
    folder = shutil.copytree(tiny(), tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny_model().save_pretrained(folder, max_shard_size="700KB")
    module = "base_model.model.model.layers.1.mlp.up_proj"
    factors = {f"{module}.lora_A.weight": randn(8, 128) / 20, f"{module}.lora_B.weight": randn(256, 8) / 20}
    save(folder / "adapter_model.safetensors", factors)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    return folder


@pytest.mark.parametrize(
    ("change", "pattern", "has_data"),
    [
        (rewrite, "model-00001-*", False),
        (rename_over, "model-00002-*", False),
        (rename_over, "model-00002-*", True),
        (os.unlink, "model-00002-*", True),
        (append_space, "config.json", False),
        (append_space, "*.index.json", False),
        (rename_over, "adapter_model.*", True),
        (append_space, "adapter_config.json", False),
    ],
)
def test_a_change_stops_the_run(tmp_path, source, calibration, change, pattern, has_data):
    [path], recipe = source.glob(pattern), Recipe(method="gptq", calibration=calibration) if has_data else Recipe()
    with pytest.raises(InputError, match=f"{path.name} changed while"):
        ptq_cli.quantize(source, tmp_path / "out", recipe, progress=Meanwhile(change, path))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_restored", [False, True])
def test_kept_work_is_never_mixed(tmp_path, source, calibration, quantized, monkeypatch, is_restored):
    monkeypatch.setattr(destination, "_WORTH_KEEPING_SECONDS", -1)
    [path], keys = source.glob("model-00002-*"), {"method": "gptq", "calibration": calibration}
    original = path.read_bytes()

    class AfterABlock(Meanwhile):
        def advance(self, steps):
            if list(tmp_path.glob(".ptq-partial*/journal")):
                super().advance(steps)

    with pytest.raises(InputError, match="changed while"):
        ptq_cli.quantize(source, tmp_path / "out", Recipe(**keys), progress=AfterABlock(rename_over, path))
    assert list(tmp_path.glob(".ptq-partial*/journal"))
    if is_restored:
        path.write_bytes(original)
    ptq_cli.quantize(source, tmp_path / "out", Recipe(**keys), device="cpu")
    found, fresh = (folder / "model.safetensors" for folder in (tmp_path / "out", quantized(source, **keys)))
    assert found.read_bytes() == fresh.read_bytes()


def test_a_change_stops_an_export(tmp_path, tiny, quantized):
    release = quantized(tiny())
    with pytest.raises(InputError, match="changed while"):
        export(release, "float", tmp_path / "out", Meanwhile(rewrite, release / "model.safetensors"))
    assert not (tmp_path / "out").exists()


@pytest.mark.xdist_group("forks")
def test_a_change_stops_all_workers(tmp_path):
    source = save(tmp_path / "bare.safetensors", {"a.weight": randn(8, 8), "b.weight": randn(8, 8)})
    (tmp_path / "writer.py").write_text(
        "from ptq_cli.pipeline import units\n"
        "def touch_first(unit, *rest, then=units.quantize_unit):\n"
        "    unit[0].tensor.path.touch()\n"
        "    return then(unit, *rest)\n"
        "units.quantize_unit = touch_first\n"
    )
    flags = ["-o", tmp_path / "out", "--workers", 2, "--plugin", tmp_path / "writer.py"]
    code, _, err = Forked("-m", "ptq_cli", "quantize", source, *flags).finish()
    assert (code, "changed while" in err) == (2, True), err
    assert not (tmp_path / "out").exists()
