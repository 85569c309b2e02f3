"""Data for rerankers, translators and speech models."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from support import tiny_model

import ptq_cli
from ptq_cli import InputError
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Request


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def bert(tmp_path):
    vocabulary = {
        word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"])
    }
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path / "bert")
    return {"family": "bert", "folder": tmp_path / "bert"}


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("p.jsonl", lines({"query": "a b", "passage": "c", "label": 1}), None),
        ("p.csv", "Label;Sentence1;Sentence2\n1;a b;c\n", None),
        ("p.tsv", "question\tsentence\tlabel\na b\tc\t1\n", None),
        ("p.jsonl", lines({"left": "a b", "text": "b b", "right": "c", "label": 1}), "left,right"),
    ],
)
def test_a_pair_is_one_sample_with_its_token_types(load, bert, name, content, column):
    [sample] = load(name, content, column=column, **bert).samples
    assert sample.inputs["input_ids"].tolist() == [2, 5, 6, 3, 7, 3]
    assert (sample.inputs["token_type_ids"].tolist(), sample.label) == ([0, 0, 0, 0, 1, 1], 1)


def test_a_long_passage_is_cut_and_a_row_with_half_a_pair_is_counted(load, bert):
    dataset = load("p.jsonl", lines({"query": "a", "passage": "c " * 99}, {"query": "b", "passage": ""}), **bert)
    assert [each.inputs["input_ids"].tolist() for each in dataset.samples] == [[2, 5, 3, *[7] * 12, 3]]
    assert dataset.rows_skipped == {"has no text in 'passage'": 1} and "row 2" in dataset.notes[0]


@pytest.mark.parametrize("row", [{"source": "w1 w2", "target": "w3"}, {"translation": {"en": "w1 w2", "de": "w3"}}])
def test_the_encoder_reads_the_source_and_the_decoder_the_target(load, row):
    [sample] = load("p.jsonl", lines(row), family="t5").samples
    assert {name: each.tolist() for name, each in sample.inputs.items()} == {
        "input_ids": [1, 5, 6],
        "decoder_input_ids": [0, 1],
    }
    assert sample.label.tolist() == [1, 7]


def save_tones(folder, *seconds, rate=16000, suffix=".wav", channels=1):
    folder.mkdir(exist_ok=True)
    for index, length in enumerate(seconds):
        tone = np.sin(2 * np.pi * (200 + 70 * index) * np.arange(int(length * rate)) / rate) / 2
        soundfile.write(folder / f"tone{index}{suffix}", np.tile(tone[:, None], channels), rate)
    return folder


@pytest.fixture
def wav2vec2(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": [16, 16], "conv_kernel": [20, 16], "conv_stride": [20, 16]}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embeddings=16)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder := tmp_path / "wav2vec2")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def heard(folder, audio):
    model = transformers.AutoModelForCTC.from_pretrained(folder)
    return load_dataset(Request(str(audio), 8, None, 0), Reader(model, folder, trusts_remote=False))


def test_audio_is_heard_alike_in_any_rate_and_format(tmp_path, wav2vec2):
    [plain] = heard(wav2vec2, save_tones(tmp_path / "plain", 1)).samples
    [other] = heard(wav2vec2, save_tones(tmp_path / "other", 1, rate=44100, suffix=".FLAC", channels=2)).samples
    torch.testing.assert_close(*(each.inputs["input_values"][200:-200] for each in (plain, other)), rtol=0, atol=0.01)


def test_a_long_recording_is_cut_and_bad_ones_are_named(tmp_path, wav2vec2):
    dataset = heard(wav2vec2, audio := save_tones(tmp_path / "audio", 31, 0.01, rate=4000))
    assert [len(each.inputs["input_values"]) for each in dataset.samples] == [30 * 16000, 16000]
    assert "tone1.wav is shorter" in dataset.notes[0]
    (audio / "broken.wav").write_text("no sound")
    with pytest.raises(InputError, match=r"broken\.wav is not readable audio"):
        heard(wav2vec2, audio)
    with pytest.raises(InputError, match="holds no audio"):
        heard(wav2vec2, wav2vec2)


def test_wav2vec2_calibrates_and_exports(ptq, tmp_path, wav2vec2, quantized):
    audio = save_tones(tmp_path / "audio", *[1] * 6)
    release = quantized(wav2vec2, scheme="w8a8", target="onnx", calibration={"data": str(audio), "samples": 4})
    assert 0 < ptq_cli.evaluate(release, wav2vec2, audio)["kl"] < 0.01
    done = ptq("export", release, "--to", "onnx", "-o", "out", "--unsigned", "--json")
    assert done.code == 0 and done.json["graphs"]["onnx/model.onnx"]["sqnr_db"] > 20, done.out


def test_whispers_decoder_reads_what_the_original_transcribes(tmp_path):
    model = tiny_model("whisper", max_source_positions=50, max_target_positions=12, begin_suppress_tokens=None)
    model.save_pretrained(folder := tmp_path / "whisper")
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    request = Request(str(save_tones(tmp_path / "audio", 2.5)), 8, None, 0)
    samples = load_dataset(request, Reader(model, folder, trusts_remote=False)).samples
    assert len(samples) == 3
    for sample in samples:
        logits = model(**{name: each[None] for name, each in sample.inputs.items()}).logits[0]
        assert torch.equal(logits.argmax(dim=1), sample.label) and len(sample.label) > 1
