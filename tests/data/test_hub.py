"""Data sets and models from a stand-in for the Hub on this machine, through huggingface_hub's own client."""

import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import pyarrow
import pytest
from huggingface_hub import constants

from ptq_cli import InputError
from ptq_cli.data import selection

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlparse(self.path).path), self.server
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/tree/" in path:
            self.reply(
                json.dumps(
                    [
                        {"type": "file", "path": each, "size": len(hub.files[each] or b""), "oid": COMMIT}
                        for each in hub.files
                    ]
                ).encode()
            )
        elif path.startswith("/api/"):
            self.reply(
                json.dumps({"id": "x", "sha": COMMIT, "siblings": [{"rfilename": n} for n in hub.files]}).encode()
            )
        elif hub.files.get(name) is None:
            self.reply(b"", 404, **{"X-Error-Code": "EntryNotFound"})
        else:
            hub.served.add(name)
            self.reply(hub.files[name], ETag=f'"{hashlib.sha1(hub.files[name]).hexdigest()}"')

    do_HEAD = do_GET

    def reply(self, content, status=200, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves its `files` as any repository's, and notes which it has `served`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.served, address = {}, set(), f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", str(tmp_path / "hub"), raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def rows(word, count=1):
    return f"{json.dumps({'text': word})}\n".encode() * count


def words_in(dataset):
    return {f"w{int(sample.inputs['input_ids'][1]) - 4}" for sample in dataset.samples}


def test_subsets(load, hub):
    hub.files = {
        "README.md": b"",
        "en/train-0.jsonl": rows("w1"),
        "en/test-0.jsonl": rows("w2"),
        "de/train-0.jsonl": b"",
    }
    assert [words_in(load("some/data:en", seed=seed)) for seed in (0, None)] == [{"w1"}, {"w2"}]
    with pytest.raises(InputError, match="subsets, as owner/name:subset: de, en"):
        load("some/data")


CARD = b"""---
configs:
- config_name: small
  data_files: a_small.jsonl
- config_name: all
  default: true
  data_files:
  - {split: train, path: ["a_*.jsonl", "deep/**/x.jsonl"]}
  - {split: holdout, path: b.jsonl}
- config_name: german
  data_dir: ./de
- config_name: pictures
  data_files: "*.tar"
---
"""


def test_subsets_that_the_card_defines(load, hub, monkeypatch):
    names = ["a_small", "a_large", "deep/1/2/x", "b", "de/train", "de/test", "a_folder/other"]
    hub.files = {"README.md": CARD} | {f"{name}.jsonl": rows(f"w{n}") for n, name in enumerate(names)}
    expected = {
        "": {"w0", "w1", "w2"},
        ":small": {"w0"},
        "::holdout": {"w3"},
        ":german": {"w4"},
        ":german:test": {"w5"},
    }
    assert {end: words_in(load(f"some/data{end}")) for end in expected} == expected
    for end, message in ((":big", "subset: small, all, german, pictures"), (":pictures", "no files that ptq reads")):
        with pytest.raises(InputError, match=message):
            load(f"some/data{end}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert words_in(load("some/data:small")) == {"w0"}


def test_one_split_is_taken_and_named(ptq, load, hub, tiny, quantized):
    splits = {"train_gen": "w1", "train_sft": "w2", "test_sft": "w3 w3", "test_gen": "w4"}
    hub.files = {f"data/{split}-00000-of-00001.jsonl": rows(word) for split, word in splits.items()}
    assert (words_in(load("some/data")), words_in(load("some/data::train_gen"))) == ({"w2"}, {"w1"})
    assert "some/data, split train_sft" in ptq("quantize", tiny(), "--calib", "some/data", "--dry-run").out
    assert "split test_sft" in ptq("eval", quantized(tiny()), "--against", tiny(), "--data", "some/data").out
    with pytest.raises(InputError, match="no split 'dev'"):
        load("some/data::dev")


def test_scoring_on_the_only_split_says_so(load, hub):
    hub.files = {"train/latest.jsonl": rows("w1")}
    assert "no test or validation split, so this scores train" in load("some/data", seed=None).notes[0]


def test_compressed_shards_are_read_only_as_far_as_needed(load, hub, monkeypatch):
    monkeypatch.setattr(selection, "_KEPT_CHARACTERS", 1000)
    shards = [rows("w1", 5), rows("w2", 200) + b"not JSON", rows("w3")]
    hub.files = {f"en/c4-train.0000{n}-of-01024.json.gz": gzip.compress(each) for n, each in enumerate(shards)}
    assert "w2" in words_in(load("some/c4", samples=4)) and len(hub.served) == 2
    hub.files = {"val.jsonl.zst": pyarrow.compress(rows("w4"), "zstd", asbytes=True)}
    assert words_in(load("some/pile-val")) == {"w4"}


def test_a_cached_data_set_works_offline(load, hub, monkeypatch):
    hub.files = {"data/train.jsonl": rows("w1"), "data/test.jsonl": rows("w2")}
    online = load("some/data").describe()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.files = {}
    assert load("some/data").describe() == online


def test_a_model_with_no_owner_and_one_that_lacks_a_file(ptq, hub, tiny):
    hub.files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    assert ptq("quantize", "gpt2", "--card", "--json").json["output"] == "gpt2-w8a16"
    assert huggingface_hub.ModelCard.load("gpt2-w8a16/README.md").data.base_model == "gpt2"
    hub.files["extra/notes.txt"] = None
    done = ptq("quantize", "some/model")
    assert done.code == 2 and "lists extra/notes.txt in some/model" in done.err


def test_a_model_with_only_a_pickle_gets_the_commands(ptq, hub, tiny):
    hub.files = {"config.json": (tiny() / "config.json").read_bytes(), "pytorch_model.bin": b"x"}
    assert "hf download some/old --local-dir old && python -c" in ptq("quantize", "some/old").err
    assert hub.served == {"config.json"}
