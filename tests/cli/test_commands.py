"""What the command line prints, and its exit codes."""

import os
import pty
import subprocess
import sys

import pytest
import torch
import yaml
from support import as_printed, logits, randn, read_json, save

import ptq_cli


@pytest.mark.parametrize("keys", [("--scheme", "w4a16"), ("--scheme", "nvfp4a16"), ("--scheme", "fp8-e5m2")])
def test_the_summary_ends_with_a_line_that_loads_the_result(ptq, tiny, keys):
    printed = ptq("quantize", tiny(), *keys).out
    assert "bits per weight" in printed.splitlines()[1]
    assert logits(as_printed(printed)).isfinite().all()


def test_json_is_one_document_and_inspect_repeats_the_manifest(ptq, tmp_path, tiny):
    written, inspected = ptq("quantize", tiny(), "-o", "q", "--json").json, ptq("inspect", "q", "--json").json
    manifest = read_json(tmp_path / "q" / "ptq_manifest.json")
    for key in ("summary", "tensors"):
        assert written[key] == inspected[key] == manifest[key]
    assert manifest["summary"]["bytes"] == (tmp_path / "q" / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "arguments",
    [
        ("quantize",),
        ("quantise", "m"),
        ("quantize", "m", "--threads", "0"),
        ("quantize", "m", "--max-shard-size", "big"),
        ("quantize", "m", "--device", "tpu"),
        ("inspect", "m", "--sort", "colour"),
        ("export", "m", "--to", "onnx", "-o", "x"),
        ("methods", "nope"),
    ],
    ids=" ".join,
)
def test_bad_usage_is_exit_2_and_json_too(ptq, arguments):
    result = ptq(*arguments, "--json")
    assert (result.code, result.json["error"]["kind"]) == (2, "input")
    assert result.json["error"]["message"] in result.err


def test_a_bug_is_exit_70_with_a_traceback_only_on_request(ptq, monkeypatch, tiny):
    monkeypatch.setattr("ptq_cli.pipeline.planning.make_plan", lambda *_: 1 / 0)
    plain, debugged = ptq("quantize", tiny()), ptq("quantize", tiny(), "--debug")
    assert (plain.code, "Traceback" in plain.err, "Traceback" in debugged.err) == (70, False, True)


def test_every_listed_name_prints_yaml_that_is_a_recipe(ptq):
    for names in ptq("methods", "--json").json.values():
        for name in names:
            assert name in ptq("methods").out
            assert ptq_cli.Recipe(**yaml.safe_load(ptq("methods", name).out)).given()


def test_tables_fit_80_columns_and_cut_no_name(ptq, tiny):
    ptq("quantize", tiny("bert"), "-o", "q", "--scheme", "w4a16")
    ptq("quantize", tiny(), "-o", "mixed", "--config", "mixed-4-8")
    for arguments in (("q",), ("mixed",), (tiny("bert"),), ("q", "--tensor", "pooler.dense")):
        assert max(map(len, ptq("inspect", *arguments).out.splitlines())) <= 80
    assert "encoder.layer.1.attention.output.dense" in ptq("inspect", "q").out


def test_sorting_and_filtering(ptq, tiny):
    ptq("quantize", tiny(), "-o", "q", "--config", "mixed-4-8")
    records = ptq("inspect", "q", "--sort", "sqnr", "--top", "13", "--json").json["tensors"].values()
    assert [record["sqnr_db"] for record in records] == sorted(record["sqnr_db"] for record in records)
    assert [record["scheme"] for record in records] == ["w4a16"] * 12 + ["w8a16"]
    for pattern in ("down", "*.down_proj", "re:.*down.*"):
        assert len(ptq("inspect", "q", "--filter", pattern, "--json").json["tensors"]) == 2
    for flags in (("--filter", "dwon"), ("--filter", "re:("), ("--tensor", "q_proj"), ("--tensor", "lm_head")):
        assert ptq("inspect", "q", *flags).code == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_outlier_channels_are_marked_before_and_after(ptq, tmp_path, dtype):
    weight = randn(12, 64).to(dtype)
    weight[7] *= 30
    weight[3] = -weight[3].abs()
    source = save(tmp_path / "m.safetensors", {"a.weight": weight})
    ranges = ptq("inspect", source, "--tensor", "a", "--json").json["ranges"]
    assert ranges == torch.stack(weight.aminmax(dim=1), dim=1).tolist()
    ptq("quantize", source, "-o", "q", "--group-size", "32")
    assert torch.tensor(ptq("inspect", "q", "--tensor", "a", "--json").json["scales"]).shape == (12, 2)
    for path in (source, "q"):
        lines = ptq("inspect", path, "--tensor", "a").out.splitlines()
        assert [line.split()[0] for line in lines if line.endswith("outlier")] == ["7"]


def test_inspect_points_at_a_nan(ptq, tmp_path):
    weight = randn(4, 8)
    weight[2, 1] = torch.nan
    source = save(tmp_path / "m.safetensors", {"a.weight": weight})
    assert ptq("inspect", source, "--tensor", "a", "--json").json["tensors"]["a.weight"]["non_finite_channels"] == [2]
    assert "NaN/Inf" in ptq("inspect", source).out


def test_names_from_a_checkpoint_stay_text(ptq, tmp_path):
    source = save(tmp_path / "m.safetensors", {"[red]\x1b[2J:smile:.weight": randn(4, 8)})
    for arguments in (("quantize", source, "--dry-run"), ("quantize", source, "-o", "q"), ("inspect", "q")):
        assert "[red]\\x1b[2J:smile:" in ptq(*arguments).out
    assert "\x1b" not in ptq("inspect", "q", "--tensor", "\x1b[2J").err


def test_the_common_path_imports_neither_torch_nor_transformers(tmp_path, tiny):
    script = (
        "import sys; from ptq_cli.cli import run\n"
        f"assert run(['quantize', {str(tiny())!r}, '-o', 'q', '--device', 'cpu']) == run(['inspect', 'q']) == 0\n"
        f"assert run(['inspect', {str(tiny('bert'))!r}]) == run(['export', 'q', '--to', 'float', '-o', 'f']) == 0\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(ptq, tmp_path, tiny):
    assert ptq("quantize", tiny(), "-o", "logged").err == "Quantizing...\n"
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ptq_cli", "quantize", tiny(), "-o", tmp_path / "q"]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"})
    drawn = os.read(ours, 1 << 16).decode(errors="replace")
    assert "━" in drawn
    assert "%" in drawn
