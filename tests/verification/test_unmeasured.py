"""No gate passes, and no verdict is good, by data that never ran through a quantized part."""

import json

import pytest
import torch
from support import save, words

import ptq_cli

TOWER = {"quantize_vision": True, "rules": [{"match": "*vision_tower*proj", "scheme": "w2a16"}]}


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": words(20, n), "image": f"{n}.png"}) + "\n" for n in range(8)))
    return path


def test_a_ruined_tower_under_text(ptq, tiny, rows, tmp_path):
    source = tiny("llava")
    (tmp_path / "r.yaml").write_text(json.dumps(TOWER | {"scheme": "w8a16", "method": "mse"}))
    gated = ptq("quantize", source, "--config", "r.yaml", "--calib", rows, "--max-kl", 0.05, "-o", "a")
    assert gated.code == 1 and "never ran through" in gated.err and not (tmp_path / "a").exists()
    done = ptq("quantize", source, "--config", "r.yaml", "--data", rows, "-o", "b")
    assert "Verdict: probably unusable: rows.jsonl never ran through" in done.out and "not used: 'image'" in done.err
    assert ptq_cli.inspect(tmp_path / "b")["quality"]["kl"] < 0.001
    against = ["b", "--against", source, "--data", rows]
    assert "Verdict          none" in ptq("eval", *against).out
    unmeasured = ptq("eval", *against, "--json").json["unmeasured"]
    assert unmeasured and all("vision_tower" in name or "projector" in name for name in unmeasured)
    for gate in ("--max-kl", "--max-perplexity-increase"):
        checked = ptq("verify", *against, gate, 5)
        assert checked.code == 1 and "never ran through" in checked.err


def test_a_tower_in_float_or_with_pictures_passes(tiny, quantized, rows, tmp_path):
    source = tiny("llava", image_token_index=3)
    assert ptq_cli.inspect(quantized(source, gates={"max_kl": 0.05, "data": str(rows)}))["quality"]["kl"] < 0.05
    inputs = {"input_ids": torch.tensor([[3] * 16 + [5, 6, 7]]), "pixel_values": torch.ones(1, 3, 16, 16)}
    gates = {"max_kl": 0.05, "data": str(save(tmp_path / "both.safetensors", inputs))}
    assert ptq_cli.inspect(quantized(source, quantize_vision=True, gates=gates))["quality"]["basis"] == "given data"


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {"num_local_experts": 16}), ("gpt_oss", {"num_local_experts": 16}), ("mamba", {})],
    ids=["separate experts", "stacked experts", "a weight that its parent multiplies"],
)
def test_a_good_model_passes_though_some_modules_are_never_called(tiny, quantized, tmp_path, family, settings):
    data = save(tmp_path / "short.safetensors", {"input_ids": torch.tensor([[5, 6]])})
    release = quantized(source := tiny(family, **settings), gates={"max_kl": 0.05, "data": str(data)})
    assert ptq_cli.inspect(release)["quality"]["verdict"] == "near lossless"
    notes = ptq_cli.evaluate(release, source, data)["notes"]
    assert any("router gave no token" in note for note in notes) == bool(settings)
