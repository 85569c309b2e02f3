"""A file reaches the model as it is meant, and whatever of it is not used is named."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from ptq_cli import InputError
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Request

USER = {"role": "user", "content": "w1"}


def tokens_of(dataset):
    return [sample.inputs["input_ids"].tolist() for sample in dataset.samples]


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def test_messages_without_content_are_counted(load):
    empty = [{"role": "assistant", "content": None}, {"role": "assistant"}, {"from": "gpt"}]
    dataset = load("a.jsonl", lines({"messages": [USER]}, *({"messages": [USER, each]} for each in empty)))
    assert dataset.rows_skipped == {"has a message with neither content nor a tool call": 3}
    assert len(dataset.samples) == 1 and "So too row 3, row 4." in dataset.notes[0]


def test_unused_columns_and_cut_pairs_are_named(load):
    rows = [{"prompt": "w1", "chosen": "w2", "rejected": "w3", "image": image, "blank": ""} for image in ("a", None)]
    assert load("a.jsonl", lines(*rows), samples=2).notes == [
        "Columns of a.jsonl that are not used: 'rejected', 'image' in 1 of the rows."
    ]
    pairs = [{"query": "w1", "passage": " ".join(["w2"] * count), "negative": "w3"} for count in (15, 16)]
    assert load("b.jsonl", lines(*pairs), family="bert", samples=2).notes == [
        "A sequence length of 16 cuts off the end of row 2.",
        "Columns of b.jsonl that are not used: 'negative'.",
    ]


@pytest.mark.parametrize(("family", "texts"), [("llama", ["text"]), ("bert", ["sentence1", "sentence2"])])
def test_other_columns_of_parquet_are_never_read(load, tmp_path, family, texts):
    others = {"at": pyarrow.array([1], pyarrow.timestamp("ns")), "blob": [b"\xee" * 1000]}
    table = pyarrow.table({name: ["w1"] for name in texts} | others)
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet", compression="none")
    blob, content = (
        pyarrow.parquet.read_metadata(path).row_group(0).column(len(texts) + 1),
        bytearray(path.read_bytes()),
    )
    content[blob.dictionary_page_offset : blob.data_page_offset] = bytes(
        blob.data_page_offset - blob.dictionary_page_offset
    )
    dataset = load("a.parquet", content, family)
    assert tokens_of(dataset)[0][-1] == 5 and "not used: 'at', 'blob'" in dataset.notes[0]


def test_a_folder_of_parts(load, tmp_path):
    for name, word in (("day=1/part-0", "w1"), ("day=2/part-0", "w2")):
        (path := tmp_path / "parts" / f"{name}.snappy.parquet").parent.mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.table({"text": [word]}), path)
    for name in ("_SUCCESS", "about.json"):
        (tmp_path / "parts" / name).touch()
    dataset = load("parts", samples=2)
    assert (tokens_of(dataset), dataset.notes) == ([[1, 5], [1, 6]], ["Not used of parts: about.json."])


def test_a_folders_test_split_is_kept_from_calibration(load, tmp_path):
    (tmp_path / "set").mkdir()
    for split, word in (("train", "w1"), ("test", "w2")):
        (tmp_path / "set" / f"{split}.jsonl").write_text(lines({"text": word}))
    assert [tokens_of(load("set", seed=seed)) for seed in (0, None)] == [[[1, 5]], [[1, 6]]]
    assert "Not used of set: test.jsonl." in load("set").notes


@pytest.fixture
def seen(load, tmp_path):
    """The data set of a folder with one image."""
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "processor")

    def dataset(name, values, **options):
        (folder := tmp_path / name.replace(".", "-")).mkdir()
        Image.fromarray(values).save(folder / name, **options)
        return load(folder.name, family="vit", folder=tmp_path / "processor")

    return dataset


RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
DEEP = RAMP.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", DEEP),
        ("big.tif", DEEP.astype(">u2")),
        ("int.tif", DEEP.astype("i4")),
        ("f.tif", RAMP / np.float32(255)),
    ],
)
def test_deep_images_are_scaled(seen, name, values):
    found, expected = (each.samples[0].inputs["pixel_values"] for each in (seen(name, values), seen("b.png", RAMP)))
    assert torch.equal(found, expected)


def test_an_image_of_unknown_range_and_one_of_several_frames(seen):
    with pytest.raises(InputError, match="cannot tell which is white"):
        seen("a.tif", RAMP * np.float32(9))
    assert "first frame is used of b.tif" in seen("b.tif", RAMP, append_images=[Image.fromarray(RAMP)]).notes[0]


def test_a_flac_of_unknown_length(tmp_path):
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    reader = Reader(SimpleNamespace(main_input_name="input_values"), tmp_path, trusts_remote=False)
    (path := tmp_path / "audio" / "a.flac").parent.mkdir()
    soundfile.write(path, np.sin(np.arange(31 * 4000)) / 2, 4000)

    def heard():
        return load_dataset(Request(str(path.parent), 8, None, 0), reader).describe()

    expected, content = heard(), bytearray(path.read_bytes())
    content[21:26] = bytes([content[21] & 0xF0, 0, 0, 0, 0])
    path.write_bytes(content)
    assert soundfile.info(path).frames > 1 << 60 and heard() == expected and expected["samples"] == 2
