"""Small public models, by their Hugging Face ids."""

import re
from pathlib import Path

import jiwer
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file
from support import SMOL, as_printed, load_in_transformers, logits, relative_error

import ptq_cli
from ptq_cli.checkpoint.checkpoint import open_checkpoint

pytestmark = pytest.mark.hub
TEXT = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in his book."
STORY = f"""{TEXT} In winter the supply boat came only once a month, so he counted his candles and his tins of soup
with care. His daughter, who taught mathematics in the city, sent him puzzles in her letters, and he worked on them
while the wind shook the windows. One night he saw a small fishing boat drifting toward the rocks. He rang the bell,
ran down to the shore with a rope, and pulled two frightened brothers out of the water. They stayed for three days,
mended his roof, and promised to come back in the spring with fresh bread and a new radio."""


@pytest.fixture(scope="module")
def divergence():
    """The mean KL from SmolLM2's predictions on a text to those of a model."""
    folder = open_checkpoint(SMOL).folder
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def of(model, text):
        p, q = (each(**tokenizer(text, return_tensors="pt")).logits.log_softmax(-1) for each in (original, model))
        return float((p.exp() * (p - q)).sum(-1).mean())

    return of


@pytest.mark.xdist_group("smollm")
def test_the_default_job_barely_moves_smollm(ptq, tmp_path, divergence):
    assert ptq("quantize", SMOL).code == 0
    folder = tmp_path / "SmolLM2-135M-Instruct-w8a16"
    assert transformers.AutoTokenizer.from_pretrained(folder).tokenize("The lamp") == ["The", "\u0120lamp"]
    assert 0 < divergence(load_in_transformers(folder, dtype=torch.float32), TEXT) < 0.01


@pytest.mark.xdist_group("smollm")
def test_realign_beats_the_data_free_result_on_other_text_and_smollm_still_answers(tmp_path, quantized, divergence):
    # The first two blocks are quantized as a model of their own, to be quick, and then put back.
    source = open_checkpoint(SMOL).folder
    tokenizer, start = transformers.AutoTokenizer.from_pretrained(source), tmp_path / "start"
    transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=2).save_pretrained(start)
    tokenizer.save_pretrained(start)

    def whole(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        logits(blocks := load_in_transformers(folder, dtype=torch.float32))  # the first pass decodes the weights
        model.model.layers = blocks.model.layers + model.model.layers[2:]
        return model

    calibration = {"data": str(Path(__file__).parents[1] / "LICENSE"), "samples": 4, "seq_len": 128}
    folder = quantized(start, scheme="w3a16", method="realign", calibration=calibration)
    records = [record for record in ptq_cli.inspect(folder)["tensors"].values() if record["quantized"]]
    assert [record["rounding"]["kind"] for record in records] == ["realign"] * 14
    realigned, data_free = whole(folder), whole(quantized(start, scheme="w3a16"))
    assert 0 < divergence(realigned, STORY) < 0.7 * divergence(data_free, STORY)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(realigned.generate(**prompt, max_new_tokens=3, do_sample=False)[0])


@pytest.mark.parametrize(("name", "layers"), [("distilbert/distilgpt2", 24), ("timm/resnet18.a1_in1k", 20)])
def test_a_round_trip_through_export(ptq, tmp_path, name, layers):
    ptq("quantize", name, "-o", "q")
    assert ptq("export", "q", "--to", "float", "-o", "float").code == 0
    source = load_file(open_checkpoint(name).weight_files[0])
    exported = load_file(tmp_path / "float" / "model.safetensors")
    assert {k: (v.shape, v.dtype) for k, v in source.items()} == {k: (v.shape, v.dtype) for k, v in exported.items()}
    changed = [key for key in source if not torch.equal(source[key], exported[key])]
    assert len(changed) == layers
    assert max(relative_error(exported[key], source[key]) for key in changed) < 0.03


def test_whisper_transcribes_by_the_printed_line(ptq):
    model = as_printed(ptq("quantize", "openai/whisper-tiny", "-o", "q").out)
    features = transformers.AutoFeatureExtractor.from_pretrained("q")(torch.zeros(16_000), return_tensors="pt")
    assert torch.equal(*(each.generate(**features, max_new_tokens=4) for each in (model, ptq_cli.load("q"))))
    assert ptq("verify", "q", "--target", "transformers", "--run").code == 0


def test_an_embedding_model_encodes_by_the_printed_line(ptq):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = as_printed(ptq("quantize", name, "-o", "q").out)
    original = SentenceTransformer(str(open_checkpoint(name).folder))
    assert 0.999 < model.similarity(model.encode(TEXT), original.encode(TEXT)) < 1


def test_whispers_word_error_rate_is_that_of_its_greedy_transcripts(ptq, tmp_path):
    (audio := tmp_path / "audio").mkdir()
    soundfile.write(audio / "a.wav", silence := torch.zeros(16_000).numpy(), 16_000)
    (audio / "a.txt").write_text("Thank you, all.")
    name = "openai/whisper-tiny"
    assert ptq("quantize", name, "-o", "q").code == 0
    (score,) = ptq("eval", "q", "--against", name, "--data", audio, "--json").json["scores"]
    processor, model = transformers.AutoProcessor.from_pretrained("q"), ptq_cli.load("q", dtype=torch.float32)
    heard = processor.decode(model.generate(**processor(silence, return_tensors="pt"))[0], skip_special_tokens=True)
    assert score["result"] == pytest.approx(jiwer.wer("thank you all", re.sub(r"[^\w ]", "", heard.lower())), abs=1e-4)
