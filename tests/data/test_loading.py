"""Every form of data gives the same tokens, and bad data is named."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from support import randn, save, words

from ptq_cli import InputError
from ptq_cli.data.reader import Reader

TEXTS = ["w1 w2 w3", 'w4 "w5, w6', "w7"]
TOKENS = [[1, 5, 6, 7], [1, 8, 2, 10], [1, 11]]


def tokens_of(dataset):
    return [sample.inputs["input_ids"].tolist() for sample in dataset.samples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS)),
        ("a.json", "\n".join(json.dumps({"text": text}) for text in TEXTS)),
        ("b.json", json.dumps([{"Text": text} for text in [*TEXTS, " ", None]])),
        ("c.json", json.dumps(TEXTS)),
        ("d.json", json.dumps({"version": 1, "rows": [{"content": text} for text in TEXTS]})),
        ("e.json", json.dumps({"text": TEXTS, "id": [1, 2, 3]})),
        ("a.csv", '\ufeffid,text\r\n1,w1 w2 w3\r\n\r\n2,"w4 ""w5,\nw6"\r\n3,w7\r\n'),
        ("b.CSV", 'id;text\n1;w1 w2 w3\n2;w4 "w5, w6\n3;w7'.encode("utf-16")),
        ("c.csv", 'sep=;\nMy samples, 2026;\n;\n ID ; Text\n1;w1 w2 w3;\n;\n2;w4 "w5, w6\n3;w7'),
        ("d.csv", 'Exported on Monday\n\ntext\nw1 w2 w3\n"w4 ""w5, w6"\nw7'),
        (
            "c.jsonl",
            "".join(json.dumps({key: text}) + "\n" for key, text in zip(("text", "Text", "TEXT"), TEXTS, strict=True)),
        ),
        ("a.tsv", "sentence\tid\n" + "".join(f"{text}\t1\n" for text in TEXTS)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_tables(load, name, content):
    assert tokens_of(load(name, content)) == TOKENS


def test_parquet_and_a_named_column(load, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS, "id": [1, 2, 3]}), tmp_path / "a.parquet")
    assert tokens_of(load("a.parquet", column="body")) == TOKENS
    with pytest.raises(InputError, match=r"no text column\. Its columns are 'body', 'id'"):
        load("a.parquet")


def test_an_unclosed_quotation_mark_in_a_tsv_swallows_nothing(load):
    assert tokens_of(load("a.tsv", 'text\tlabel\n" w1\t0\nw2\t1\n')) == [[1, 2, 5], [1, 6]]


@pytest.mark.parametrize(
    "row", [{"messages": [{"role": "user", "content": "w1"}]}, {"conversations": [{"from": "human", "value": "w1"}]}]
)
def test_chats_go_through_the_template_and_get_no_second_start_token(load, row):
    assert tokens_of(load("chat.jsonl", json.dumps(row))) == [[3, 5]]


def test_long_samples_are_split_short_ones_used_and_both_counted(load):
    long = load("long.json", json.dumps([words(40), words(45)]), samples=4)
    assert all(len(tokens) in (16, 11) for tokens in tokens_of(long))
    assert long.describe()["tokens_used"] - 4 + long.tokens_dropped == 85
    short = load("short.txt", "w1 w2 w3")
    assert (tokens_of(short), short.tokens_dropped) == ([[1, 5, 6, 7]], 0)
    assert "gave 1 of the 100 samples" in short.notes[0]


@pytest.mark.parametrize("most_characters", [10**9, 1000])
def test_samples_are_drawn_across_the_whole_input_by_the_seed(load, monkeypatch, most_characters):
    monkeypatch.setattr("ptq_cli.data.selection._KEPT_CHARACTERS", most_characters)
    rows = json.dumps([f"w{index} " * 15 for index in range(90) for _ in range(10)])
    first, again, other = ([t[1] for t in tokens_of(load("a.json", rows, samples=20, seed=s))] for s in (0, 0, 1))
    assert first == again != other
    assert min(first) < 25 < 70 < max(first)


def test_scoring_takes_evenly_spaced_whole_windows_with_no_special_tokens(load):
    text = " ".join(f"w{index}" for index in range(90))
    assert tokens_of(load("a.txt", text, samples=3, seq_len=8, seed=None)) == [
        list(range(s, s + 8)) for s in (4, 28, 60)
    ]


def test_an_encoder_is_scored_on_lines_and_labels_and_an_encoder_decoder_continues_the_text(load):
    assert tokens_of(load("a.txt", "\n".join(TEXTS), "bert", seed=None)) == TOKENS
    assert tokens_of(load("a.txt", family="bert")) == [[1, 5, 6, 7, 8, 2, 10, 11]]
    labelled = load("a.csv", f"text,label\n{words(40)},1\nw2,LABEL_0\n", "bert")
    assert ([int(sample.label) for sample in labelled.samples], labelled.tokens_dropped) == ([1, 0], 25)
    (sample,) = load("b.txt", "w1 w2 w3 w4", "t5").samples
    assert [t.tolist() for t in (*sample.inputs.values(), sample.label)] == [[1, 5, 6], [0, 7], [7, 8]]


def test_npz_and_safetensors(load, tmp_path):
    np.savez(tmp_path / "a.npz", input_ids=np.array(TOKENS[:2], np.uint16))
    save(tmp_path / "a.safetensors", {"input_ids": torch.tensor(TOKENS[:2]), "labels": torch.tensor(TOKENS[:2])})
    assert tokens_of(load("a.npz")) == tokens_of(load("a.safetensors")) == TOKENS[:2]


def test_images_their_classes_and_a_corrupt_one(load, tmp_path):
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "processor")
    for name, mode in (("LABEL_1/a.png", "RGBA"), ("0/b.JPG", "L")):
        (tmp_path / "images" / name).parent.mkdir(parents=True)
        Image.new(mode, (20, 30), "white").save(tmp_path / "images" / name)
    keys = {"family": "vit", "folder": tmp_path / "processor", "seed": None}
    samples = load("images", **keys).samples
    assert [(int(sample.label), sample.inputs["pixel_values"].shape) for sample in samples] == [
        (0, (3, 16, 16)),
        (1, (3, 16, 16)),
    ]
    (tmp_path / "images" / "0" / "c.png").write_bytes((tmp_path / "images" / "LABEL_1" / "a.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"c\.png is not a readable image"):
        load("images", **keys)
    with pytest.raises(InputError, match="no image processor"):
        load("images")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data/absent.txt", None, "is not a file"),
        ("a.txt", " \n", "is empty"),
        ("a.txt", bytes(range(256)), "binary data"),
        ("a.txt", "w1\ncafé".encode("latin-1"), "line 2, is not UTF-8"),
        ("a.txt", "w1 w2".encode("utf-16-le"), "no byte order mark"),
        ("a.jsonl", '{"text": "w1"}\n{"text": ', "line 2, is not valid JSON"),
        ("a.jsonl", '{"text": {"a": 5}}', "row 1 is neither text nor"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "text\n", "no rows"),
        ("a.csv", "text,id\nw1,1\nw2,2,3\n", "line 3, is not a valid row"),
        ("a.csv", "Title\ntext,id,text\nw1,1,w2\n", "line 2, names the column 'text' twice"),
        ("a.csv", "text,Text\nw1,w2\n", "Name one exactly with --column"),
        ("a.parquet", "text", "not a readable Parquet file"),
        ("a.npz", "text", "not a .npz file"),
        ("a.pt", "text", "cannot read .pt files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(load, name, content, message):
    with pytest.raises(InputError, match=message):
        load(name, content)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"input_ids": torch.tensor([[5, 96]])}, "outside the model's vocabulary"),
        ({"input_ids": torch.tensor([5, 6])}, r"shape \[samples, tokens\]"),
        ({"input_ids": torch.tensor([[5], [6]])}, "too few tokens"),
        ({"input_ids": torch.ones(1, 3000, dtype=torch.long)}, "beyond the model's 2048"),
        ({"input_ids": torch.ones(2, 4), "attention_mask": torch.ones(3, 4)}, "same samples"),
        ({"tokens": torch.ones(2, 4), "mask": torch.ones(2, 4)}, "The model takes input_ids"),
        ({"inputs_embeds": randn(2, 4, 128) * torch.nan}, "holds NaN"),
    ],
)
def test_bad_tensors(load, tmp_path, tensors, message):
    save(tmp_path / "a.safetensors", tensors)
    with pytest.raises(InputError, match=message):
        load("a.safetensors", seed=None)


def test_the_sequence_length_defaults_to_the_models_limit_and_cannot_pass_it(load):
    assert load("a.txt", words(2000), "gpt2", seq_len=None).seq_len == 256
    assert load("a.txt", family="roberta", seq_len=None).seq_len == 65
    with pytest.raises(InputError, match="257 is beyond the model's 256"):
        load("a.txt", family="gpt2", seq_len=257)


def test_a_negative_limit_is_no_limit(tmp_path):
    model = transformers.XLNetLMHeadModel(transformers.XLNetConfig(vocab_size=8, d_model=16, n_layer=1, d_inner=8))
    assert model.config.max_position_embeddings == -1
    assert [Reader(model, tmp_path, False).seq_len(each) for each in (None, 5000)] == [1024, 5000]
