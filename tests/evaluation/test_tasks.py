"""Each task's measure, against the field's library on predictions that transformers gives."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Pooling
from seqeval.metrics import f1_score
from sklearn.metrics import ndcg_score
from support import load_in_transformers, read_json, save_embedder, save_tokenizer, tiny_model, words

import ptq_cli

TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))


def table(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def encoder(tmp_path):
    def save(kind, **settings):
        config = tiny_model("bert", initializer_range=0.3, **settings).config
        getattr(transformers, f"Bert{kind}")(config).save_pretrained(folder := tmp_path / kind)
        save_tokenizer(folder)
        return folder

    return save


@torch.no_grad()
def logits_of(model, folder, *texts, **options):
    return model(transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", **options).input_ids)[
        0
    ]


def test_a_classifier_is_scored_on_every_row(encoder, quantized, tmp_path, ptq):
    folder = quantized(source := encoder("ForSequenceClassification"), scheme="w3a16", target="ptq")
    texts = [words(6, seed) for seed in range(200)]
    labels, found = (
        logits_of(x, source, texts).argmax(1) for x in (load_in_transformers(source), ptq_cli.load(folder))
    )
    data = table(tmp_path / "rows.jsonl", [{"text": x, "label": int(y)} for x, y in zip(texts, labels, strict=True)])
    accuracy, f1 = ptq_cli.evaluate(folder, source, data)["scores"]
    assert (accuracy["rows"], accuracy["original"], f1["name"]) == (200, 1, "macro F1")
    assert accuracy["result"] == pytest.approx(float((labels == found).float().mean())) and accuracy["drop"] > 0
    assert accuracy["interval"][0] < -accuracy["drop"] < accuracy["interval"][1] < 0
    assert ptq_cli.evaluate(folder, source, data, samples=20)["scores"][0]["rows"] == 20
    gate = ["verify", folder, "--against", source, "--data", data, "--max-score-drop"]
    assert (ptq(*gate, "0.1%").code, ptq(*gate, "90%").code) == (1, 0)


def test_a_tagger_gets_entity_f1(encoder, quantized, tmp_path, monkeypatch):
    folder = quantized(source := encoder("ForTokenClassification", id2label=TAGS), scheme="w3a16", target="ptq")
    rows = [words(9, seed).split() for seed in range(20)]
    wanted, found = (
        [[TAGS[int(x)] for x in row[1:]] for row in logits_of(each, source, rows, is_split_into_words=True).argmax(2)]
        for each in (load_in_transformers(source), ptq_cli.load(folder))
    )
    data = table(tmp_path / "a.jsonl", [{"tokens": x, "ner_tags": y} for x, y in zip(rows, wanted, strict=True)])
    document = ptq_cli.evaluate(folder, source, data)
    assert document["scores"][0]["result"] == pytest.approx(f1_score(wanted, found), 1e-4)
    assert document["scores"][0]["drop"] > 0.02 and document["verdict"] not in ("near lossless", "slight loss")
    untagged = table(tmp_path / "b.jsonl", [{"text": " ".join(each)} for each in rows])
    assert ptq_cli.evaluate(folder, source, untagged)["scores"][0]["name"] == "entity F1 against the original"
    with pytest.raises(ptq_cli.InputError, match="'B-CITY', which are not the model's: O, B-PER"):
        ptq_cli.evaluate(folder, source, table(tmp_path / "c.jsonl", [{"tokens": ["w1"], "tags": ["B-CITY"]}]))
    monkeypatch.setitem(sys.modules, "seqeval.metrics.sequence_labeling", None)
    assert "[tasks]" in ptq_cli.evaluate(folder, source, data)["notes"][-1]


def test_a_reranker_gets_a_verdict_and_a_gate(encoder, quantized, tmp_path, ptq):
    folder = quantized(
        source := encoder("ForSequenceClassification", num_labels=1, type_vocab_size=1), scheme="w3a16", target="ptq"
    )
    rows = [{"query": words(3, n // 5), "passage": words(7, 99 + n), "label": n % 5 // 3} for n in range(40)]
    scores = logits_of(ptq_cli.load(folder), source, *([x[key] for x in rows] for key in ("query", "passage")))
    document = ptq_cli.evaluate(folder, source, data := table(tmp_path / "rows.jsonl", rows))
    grades = np.array([each["label"] for each in rows]).reshape(8, 5)
    assert document["scores"][0]["result"] == pytest.approx(ndcg_score(grades, scores.view(8, 5), k=10), 1e-4)
    assert [each["name"] for each in document["scores"]] == ["nDCG@10", "MRR", "order against the original"]
    assert (
        document["verdict"]
        and "max_score_drop" in ptq("verify", folder, "--against", source, "--data", data, "--max-kl", 1).err
    )
    bare = table(tmp_path / "bare.jsonl", [{key: x[key] for key in ("query", "passage")} for x in rows])
    assert ptq("verify", folder, "--against", source, "--data", bare, "--max-score-drop", 0).code == 1


def test_an_embedding_model_retrieves(quantized, tmp_path):
    source = save_embedder(tmp_path / "embedder", Pooling(64))
    data = table(tmp_path / "rows.jsonl", [{"query": words(9, n), "positive": words(9, n)} for n in range(12)])
    scores = ptq_cli.evaluate(quantized(source), source, data)["scores"]
    assert [(each["name"], each["rows"], each["result"]) for each in scores] == [("nDCG@10", 12, 1), ("MRR", 12, 1)]


def test_exact_match_is_that_of_greedy_decoding(tiny, quantized, tmp_path):
    folder = quantized(source := tiny(), scheme="w5a16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = None
    (plain := tmp_path / "plain").mkdir()
    for name in ("config.json", "model.safetensors"):
        (plain / name).write_bytes((source / name).read_bytes())
    tokenizer.save_pretrained(plain)
    prompts = [words(5, seed) for seed in range(30)]
    given = tokenizer(prompts, return_tensors="pt").input_ids
    before, after = (
        each.generate(given, max_new_tokens=2, do_sample=False, eos_token_id=None)[:, -2:]
        for each in (load_in_transformers(source), ptq_cli.load(folder))
    )
    kept = (before > 3).all(dim=1).nonzero()[:, 0]
    rows = [{"prompt": prompts[at], "completion": tokenizer.decode(before[at])} for at in kept]
    (score,) = ptq_cli.evaluate(folder, plain, table(tmp_path / "rows.jsonl", rows))["scores"]
    assert (score["name"], score["original"]) == ("exact match", 1)
    assert 1 > score["result"] == pytest.approx(float((before == after).all(dim=1)[kept].float().mean()))


def test_rows_that_repeat_are_not_held_back(tiny, quantized, tmp_path):
    rows = [{"text": f"{words(30, n % 2)} w{n}"} for n in range(40)]
    keys = {"data": table(tmp_path / "rows.jsonl", rows), "samples": 8, "self_written": 0}
    assert (
        read_json(quantized(tiny(), calibration=keys) / "ptq_manifest.json")["quality"]["basis"]
        == "calibration samples"
    )


def test_layers_are_ranked_by_their_share_of_the_loss(tiny, quantized, calibration, ptq, tmp_path):
    noisy, keys = "model.layers.1.mlp.down_proj", {"calibration": calibration | {"samples": 32}, "scheme": "w6a16"}
    folder = quantized(tiny(), **keys, rules=[{"match": noisy, "scheme": "w3a16"}])
    document = ptq("inspect", folder, "--sort", "loss", "--json").json
    name, worst = next(iter(document["tensors"].items()))
    assert name == f"{noisy}.weight" and worst["loss_share"] > 0.5
    predicted = sum(each["rounding"]["loss"] for each in document["tensors"].values() if each["quantized"])
    assert 0.2 < predicted / document["quality"]["kl"] < 5
    (recipe := tmp_path / "wider.yaml").write_text(ptq("inspect", folder).out.splitlines()[-1])
    assert ptq("quantize", tiny(), "--config", recipe, "--bits", 3, "--json").json["tensors"][name]["scheme"] == "w8a16"
    assert ptq("inspect", folder, "--html", "a.html").code == 0
    assert "share of the model" in (tmp_path / "a.html").read_text()
