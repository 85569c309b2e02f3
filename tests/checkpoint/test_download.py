"""What is fetched of a model, from a stand-in for the Hub on this machine."""

import json

import pytest
from data.test_hub import Handler, hub  # noqa: F401

from ptq_cli import InputError
from ptq_cli.checkpoint.hub import download_model

# ruff: noqa: F811
INDEX, SHARD = "model.safetensors.index.json", "model.safetensors-00001-of-00001.safetensors"


@pytest.mark.parametrize(
    ("needed", "unneeded"),
    [
        ([INDEX, SHARD, "params.json"], ["consolidated.safetensors", "consolidated.safetensors.index.json"]),
        (["model.safetensors"], ["model.fp32.safetensors", "model.fp32-00001-of-00002.safetensors", "model.onnx"]),
        (["consolidated.safetensors"], ["consolidated.00.pth"]),
        (["adapter_model.safetensors"], ["checkpoint-500/adapter_model.safetensors", "runs/events", "optimizer.pt"]),
        (
            ["model.safetensors", "2_Dense/config.json", "2_Dense/pytorch_model.bin", "3_Dense/model.safetensors"],
            ["pytorch_model.bin", "3_Dense/pytorch_model.bin"],
        ),
    ],
)
def test_weights_are_downloaded_once(hub, needed, unneeded):
    hub.files = {name: name.encode() for name in (*needed, *unneeded)}
    hub.files |= {INDEX: json.dumps({"weight_map": {"w": SHARD}}).encode()} if INDEX in needed else {}
    folder = download_model("some/model")
    assert hub.served == set(needed) and all((folder / name).exists() for name in needed)


def test_what_the_index_and_the_config_call_for_is_downloaded(hub):
    hub.files = {INDEX: b'{"weight_map": {"w": "consolidated.safetensors"}}', "consolidated.safetensors": b"w"}
    hub.files |= {"config.json": b'{"model_type": "qwen2_5_omni"}', "spk_dict.pt": b"voices"}
    download_model("some/model")
    assert hub.served == hub.files.keys()


def test_a_cached_model_opens_offline(hub, monkeypatch):
    hub.files = {"consolidated.safetensors": b"w", "2_Dense/config.json": b"{}", "2_Dense/pytorch_model.bin": b"d"}
    hub.files |= {"3_Normalize/config.json": b"{ }"}
    folder = download_model("some/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.files = {}
    assert download_model("some/model") == folder


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RevisionNotFound", "some/model has no branch, tag or commit 'v9'"),
        (403, "GatedRepo", "Accept its terms"),
        (404, "RepoNotFound", "Check the name"),
    ],
)
def test_a_refusal_names_its_cause(hub, monkeypatch, status, code, message):
    monkeypatch.setattr(Handler, "do_GET", lambda self: self.reply(b"", status, **{"X-Error-Code": code}))
    with pytest.raises(InputError, match=message):
        download_model("some/model@v9")
