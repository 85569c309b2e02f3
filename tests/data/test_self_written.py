"""Text that the model writes, mixed with the user's."""

import errno
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import TOKENS, save, tiny_model

import ptq_cli
from ptq_cli.calibration import generate
from ptq_cli.data.reader import Reader
from ptq_cli.models.key_value_cache import AppendInPlace

ONE_BLOCK = {"num_hidden_layers": 1}


@pytest.fixture
def text(calibration):
    return {key: value for key, value in calibration.items() if key != "self_written"}


def positions(document):
    return {record["inputs"]["positions"] for record in document["tensors"].values() if record["quantized"]}


def test_it_is_mixed_in_by_default_and_the_plan_and_the_manifest_say_so(ptq, cache, tiny, text):
    command = ["quantize", tiny(**ONE_BLOCK), "--calib", text["data"], "--samples", 8, "--seq-len", 32, "-o", "q"]
    assert "plus 4 self-written" in " ".join(ptq(*command, "--dry-run").out.split())
    assert not cache.exists()
    document = ptq(*command, "--json").json
    assert (document["calibration"]["samples"], document["calibration"]["self_written"]["tokens"]) == (8, 4 * 32)
    assert positions(document) == {12 * 32}
    (file,) = cache.iterdir()
    tokenizer, written = transformers.AutoTokenizer.from_pretrained(tiny()), load_file(file)["input_ids"]
    assert [each == "user" for each in tokenizer.batch_decode(written[:, :1])] == [False, True, False, False]
    assert written[2, : len(code := tokenizer("def").input_ids)].tolist() == code


def test_a_recipe_turns_it_off_and_other_data_and_models_have_none(tmp_path, cache, tiny, quantized, text):
    tokens = {"data": str(save(tmp_path / "tokens.safetensors", {"input_ids": TOKENS}))}
    for source, keys in (
        (tiny(**ONE_BLOCK), text | {"self_written": 0}),
        (tiny(**ONE_BLOCK), tokens),
        (tiny("bert"), text),
    ):
        document = ptq_cli.inspect(quantized(source, method="mse", calibration=keys))
        assert not document["calibration"].get("self_written")
    assert not cache.exists()


def test_the_cache_spares_the_writing_and_a_damaged_one_costs_only_time(monkeypatch, cache, tiny, quantized, text):
    write, calls = generate._write, []
    monkeypatch.setattr(generate, "_write", lambda *arguments: calls.append(1) or write(*arguments))

    def run(source, **keys):
        record = ptq_cli.inspect(quantized(source, method="mse", calibration=text, **keys))["calibration"]
        return record["self_written"]["samples_sha256"], len(calls)

    first, _ = run(tiny(**ONE_BLOCK))
    assert run(tiny(**ONE_BLOCK), scheme="w4a16") == (first, 1)
    next(cache.iterdir()).write_bytes(b"cut short")
    assert run(tiny(**ONE_BLOCK)) == (first, 2)
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-8] + bytes([95, 0, 0, 0, 0, 0, 0, 1]))
    assert run(tiny(**ONE_BLOCK)) == (first, 3)
    assert run(tiny())[1] == 4


def test_a_model_that_cannot_write_goes_without(monkeypatch, cache, tiny, quantized, text):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", lambda *_, **__: 1 / 0)
    document = ptq_cli.inspect(quantized(tiny(**ONE_BLOCK), method="mse", calibration=text))
    (note,) = (note for note in document["notes"] if note.startswith("No self-written text is mixed in"))
    assert "generate" in note
    assert (document["calibration"].get("self_written"), positions(document)) == (None, {8 * 32})


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("std::bad_alloc"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
    ],
    ids=["c++", "windows", "system"],
)
def test_running_out_of_memory_while_writing_drops_no_text(monkeypatch, cache, tiny, quantized, text, error):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", mock.Mock(side_effect=error))
    with pytest.raises(ptq_cli.MachineError, match="The machine failed"):
        quantized(tiny(**ONE_BLOCK), method="mse", calibration=text)


def test_a_large_model_writes_only_when_asked(monkeypatch, tiny, planned, text):
    monkeypatch.setattr("ptq_cli.plan.sampling._MOST_WEIGHTS_FOR_WRITING", 1000)
    plan = planned(tiny(), calibration=text)
    assert ("self_written" in plan["calibration"], plan["recipe"]["calibration"]["self_written"]) == (False, 0)
    assert "--self-written 0.5" in str(plan["notes"])
    assert planned(tiny(), calibration=text | {"self_written": 0.5})["calibration"]["self_written"]["samples"] == 4


@pytest.mark.parametrize(("family", "keys"), [("qwen3", {"head_dim": 128}), ("deepseek_v3", {}), ("gpt2", {})])
def test_the_estimate_counts_the_cache_that_the_model_keeps(tiny, family, keys):
    model = tiny_model(family, **keys)
    layers = model(TOKENS[:1], use_cache=True).past_key_values.layers
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    writing = generate.SelfGeneratedSamples(Reader(model, tiny(), False), 1, TOKENS.shape[1], 0, torch.float32)
    assert held <= writing.nbytes - writing.model_bytes < (1.1 if family != "deepseek_v3" else 8) * held


@torch.no_grad()
def test_tokens_are_drawn_by_the_models_own_probabilities():
    model = tiny_model(**ONE_BLOCK)
    model.lm_head.weight *= 10
    written = generate._write(model, [[5, 9]] * 4000, 3, seed=0)
    assert written[:, :2].unique(dim=0).tolist() == [[5, 9]]
    expected = model(written[:1, :2]).logits[0, -1].softmax(-1)
    assert (written[:, 2].bincount(minlength=len(expected)) / 4000 - expected).abs().max() < 0.03 < expected.max() / 3


@pytest.mark.parametrize(("family", "keys"), [("llama", {}), ("mistral", {"sliding_window": 5})])
def test_a_cache_that_grows_in_place_gives_the_logits_of_one_that_is_copied(family, keys):
    model = tiny_model(family, **ONE_BLOCK, **keys)
    settings = {"min_length": 12, "max_length": 12, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS[:2, :1], **settings).logits
    with AppendInPlace(12):
        found = model.generate(TOKENS[:2, :1], **settings).logits
    torch.testing.assert_close(found, expected)


def test_appending_copies_nothing_and_a_second_branch_leaves_the_first_alone():
    one, two, three = (torch.full((1, 2, 1, 4), float(value)) for value in (1, 2, 3))
    with AppendInPlace(3):
        stem = torch.cat([one, one], dim=-2)
        first, second = torch.cat([stem, two], dim=-2), torch.cat([stem, three], dim=-2)
        beyond = torch.cat([first, three], dim=-2)
    assert first.data_ptr() == stem.data_ptr()
    assert [each[0, 1, :, 0].tolist() for each in (first, second, beyond)] == [[1, 1, 2], [1, 1, 3], [1, 1, 2, 3]]
