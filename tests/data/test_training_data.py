"""Data as people train on it. Every row is used, or counted with a reason."""

import gzip
import json
import shutil
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from support import randn, save, words
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import ptq_cli
from ptq_cli import InputError
from ptq_cli.data import selection

# Roles become w90 and w91, and a tool or a call of one gives its name.
TEMPLATE = (
    "<s> {% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
    "{{ {'user': 'user', 'assistant': 'w90', 'system': 'w91'}[m.role] or raise_exception('Unknown role') }} "
    "{{ m.content + ' ' }}{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }} {% endfor %}"
    "{% endfor %}"
)
USER, ASSISTANT = {"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}
EXCHANGE = "<s> user w1 w90 w2"
TOOLS = [{"type": "function", "function": {"name": "w7"}}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "w8"}'}}]}


@pytest.fixture
def texts(load, tiny, tmp_path):
    """The samples of a file as the words that the model sees, and the data set."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())

    def read(name, content=None, template=TEMPLATE, **keys):
        tokenizer.chat_template = template
        shutil.rmtree(tmp_path / "tokenizer", ignore_errors=True)
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        dataset = load(name, content, folder=tmp_path / "tokenizer", **keys)
        return [tokenizer.decode(each.inputs["input_ids"]) for each in dataset.samples], dataset

    return read


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("row", "seen"),
    [
        ({"prompt": "w1", "completion": "w2"}, EXCHANGE),
        ({"prompt": [USER], "completion": [ASSISTANT]}, EXCHANGE),
        ({"prompt": "w1", "chosen": [USER, ASSISTANT], "rejected": [USER]}, EXCHANGE),
        ({"instruction": "w1", "input": "", "output": "w2"}, EXCHANGE),
        ({"instruction": "w1", "input": "w3", "output": "w2", "system": "w4"}, "<s> w91 w4 user w1 w3 w90 w2"),
        ({"messages": [USER, ASSISTANT], "tools": TOOLS}, "<s> w7 user w1 w90 w2"),
        ({"messages": json.dumps([USER]), "tools": json.dumps(TOOLS)}, "<s> w7 user w1"),
        ({"messages": [USER, CALL]}, "<s> user w1 w90 w8"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in ("w1 ", "w3")]}]},
            "<s> user w1 w3",
        ),
        ({"text": EXCHANGE}, EXCHANGE),
        ({"prompt": "w1"}, "<s> w1"),
    ],
    ids=str,
)
def test_a_row(texts, row, seen):
    assert texts("a.jsonl", lines(row))[0] == [seen]


def test_a_prompt_and_its_completion_without_a_template_or_by_column(texts):
    row = lines({"prompt": "w1", "completion": "w2"})
    assert texts("a.jsonl", row, template=None)[0] == ["<s> w1 w2"]
    assert texts("a.jsonl", column="completion")[0] == ["<s> w2"]


@pytest.mark.parametrize(
    "chat", [[USER, ASSISTANT], {"messages": [USER, ASSISTANT]}, {"conversation": [USER, ASSISTANT]}]
)
def test_one_chat_as_json(texts, chat):
    assert texts("a.json", json.dumps(chat, indent=2))[0] == [EXCHANGE]


@pytest.mark.parametrize(
    "table",
    [
        {"text": {"0": "w1", "1": "w2"}, "id": {"0": 5, "1": 6}},
        {"0": {"text": "w1"}, "1": {"text": "w2"}},
        {"columns": ["text"], "index": [0, 1], "data": [["w1"], ["w2"]]},
        {"schema": {"fields": []}, "data": [{"text": "w1"}, {"text": "w2"}]},
    ],
    ids=["columns", "index", "split", "table"],
)
def test_pandas_json(texts, table):
    assert texts("a.json", json.dumps(table))[0] == ["<s> w1", "<s> w2"]


def test_parquet_gives_every_message_the_keys_of_all(texts, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"messages": [[USER, CALL], [USER, ASSISTANT]]}), tmp_path / "a.parquet")
    assert texts("a.parquet")[0] == ["<s> user w1 w90 w8", EXCHANGE]


def test_rows_that_cannot_be_used_are_counted_and_named(texts):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}
    rows = [
        {"text": 2024},
        {"text": ""},
        {"messages": [picture]},
        {"messages": [USER | {"role": "bot"}]},
        {"text": None},
    ]
    found, dataset = texts("a.jsonl", lines(*rows, {"text": "w1"}))
    assert found == ["<s> <unk>", "<s> w1"]
    assert (dataset.describe()["rows"], sorted(dataset.rows_skipped.values())) == (6, [1, 1, 2])
    notes = " ".join(dataset.notes)
    assert "row 2 has no text, and is left out. So too row 5." in notes
    assert "row 3 has a picture, which this model cannot see" in notes and "row 4 does not suit" in notes
    with pytest.raises(InputError, match=r"No row can be used.* row 1 does not suit the chat template"):
        texts("b.jsonl", lines(rows[3]))


def test_tools_that_the_template_passes_over_get_a_note(load):
    assert "no place for tools" in load("a.jsonl", lines({"messages": [USER], "tools": TOOLS})).notes[0]


def test_quotation_marks_in_a_tsv_join_no_rows(texts):
    rows = ["w1", '" w2', "w3", 'w4 "', '"w5"']
    assert len(texts("a.tsv", "text\tlabel\n" + "".join(f"{row}\t0\n" for row in rows))[0]) == 5
    assert texts("b.tsv", "text\n" + "\n".join(rows))[0][-1] == "<s> w5"
    assert texts("c.tsv", 'label\ttext\n0\t"w1\nw2"\n')[0] == ["<s> w1 w2"]


@pytest.mark.parametrize(("name", "codec"), [("a.json.gz", "gzip"), ("a.jsonl.zst", "zstd")])
def test_compressed_files(texts, name, codec):
    content = pyarrow.compress(lines({"text": "w1"}, {"text": "w2"}).encode(), codec, asbytes=True)
    assert texts(name, content)[0] == ["<s> w1", "<s> w2"]
    with pytest.raises(InputError, match="Cannot read"):
        texts(name, gzip.compress(b"w1" * 999)[:-30] + b"x" * 30)


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()])
def test_a_long_text_has_the_tokens_that_it_has_in_one_piece(load, tmp_path, splitter):
    text = "".join(f"the {'abc'[n % 3] * (n % 5)}word,  and\n" for n in range(9000))
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = splitter
    inner.train_from_iterator([text[:999]], trainers.BpeTrainer(vocab_size=60, show_progress=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path / "bpe")
    samples = load("a.txt", text, samples=9999, seq_len=64, seed=None, folder=tmp_path / "bpe").samples
    found, whole = torch.cat([each.inputs["input_ids"] for each in samples]).tolist(), inner.encode(text).ids
    assert len(text) > 3 * selection._PIECE_CHARACTERS and found == whole[: len(whole) // 64 * 64]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_follows_the_samples_and_not_the_file(load, tmp_path, monkeypatch, name):
    monkeypatch.setattr(selection, "_KEPT_CHARACTERS", 50_000)
    load(name, lines({"text": "w1"}))
    (tmp_path / name).write_text(f"{lines({'text': words(2500).replace(' ', ' and ')})}\n" * 1000)
    tracemalloc.start()
    dataset = load(name, samples=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset.samples) == 2 and peak < (tmp_path / name).stat().st_size / 4


def test_held_back_samples_are_other_ones_and_change_no_draw(load):
    def firsts(samples):
        return {int(each.inputs["input_ids"][1]) for each in samples}

    rows = json.dumps([f"w{index}" for index in range(40)])
    plain, apart = load("a.json", rows, samples=30), load("a.json", samples=30, spare=8)
    assert firsts(plain.samples) == firsts(apart.samples) and len(firsts(apart.held_back) - firsts(apart.samples)) == 8
    assert not load("a.json", spare=8).held_back
    forced = load("a.json", spare=8, needs_spare=True)
    assert (len(forced.samples), len(firsts(forced.held_back) - firsts(forced.samples))) == (32, 8)


@pytest.mark.parametrize("has_labels", [False, True])
def test_whisper_features(tiny, quantized, tmp_path, has_labels):
    labels = {"labels": torch.tensor([[5, 6, 7, -100]] * 6)} if has_labels else {}
    data = save(tmp_path / "speech.safetensors", {"input_features": randn(6, 8, 24)} | labels)
    document = ptq_cli.inspect(quantized(tiny("whisper"), calibration={"data": str(data)}))
    assert document["tensors"]["model.decoder.layers.0.fc1.weight"]["inputs"]["positions"] == (18 if has_labels else 6)
    assert any("only its first token" in note for note in document["notes"]) != has_labels


def test_a_dry_run_shows_the_first_sample(ptq, tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text(lines({"prompt": "w1", "completion": "w2"}, {"text": ""}))
    done = ptq("quantize", tiny(), "--calib", "a.jsonl", "--dry-run")
    assert "  | user w1 <unk> w2\n" in done.out and "2 rows, 1 left out" in done.out and "row 2 has no text" in done.err
