"""`eval`, `verify`, gates and cards on each artifact, in the runtime that its users have."""

import importlib.machinery
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from llama_cpp import needs_llama_cpp
from support import load_in_transformers, read_json, words

import ptq_cli
from ptq_cli.verification.verdict import verdict_by_kl


@needs_llama_cpp
def test_a_gguf_file_gives_llama_perplexitys_kl(talker, to_gguf, float_gguf, texts, tmp_path, ptq):
    file, _ = to_gguf(source := talker("qwen2", torch.float32), scheme="Q4_0")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    (data := tmp_path / "text.txt").write_text(text := texts["prose"])
    count = len(tokenizer(text).input_ids) // 64
    flags = ["-c", 64, "-b", 64, "--chunks", count, "-t", 1, "--kl-divergence-base", tmp_path / "base"]
    llama_cpp.run("llama-perplexity", float_gguf(source), text, *flags)
    runs = (llama_cpp.run("llama-perplexity", file, text, "--kl-divergence", *flags) for _ in range(40))
    theirs = next(filter(None, (re.search(r"Mean +KLD: +(\S+)", each.stdout + each.stderr) for each in runs)))
    document = ptq("eval", file, "--against", source, "--data", data, "--seq-len", 64, "--json").json
    assert document["runtime"].startswith("llama.cpp") and document["kl"] == pytest.approx(float(theirs[1]), 0.02)
    assert all(each["tokens_per_second"] > 0 < each["memory_bytes"] for each in document["speed"].values())


def test_a_missing_runtime_is_named(talker, to_gguf, prose, monkeypatch, quantized):
    file, _ = to_gguf(source := talker())
    monkeypatch.setenv("PATH", "")
    document = ptq_cli.evaluate(file, source, prose["data"], samples=4, seq_len=64)
    assert document["runtime"] == "ptq's simulation" and "conda install" in document["notes"][0]
    with pytest.raises(ptq_cli.InputError, match="pip install vllm"):
        ptq_cli.evaluate(quantized(source), source, prose["data"], target="vllm")


@needs_llama_cpp
def test_a_gguf_runs_verdict_and_card_say_what_ran_it(talker, ptq, prose, tmp_path):
    flags = ["--calib", prose["data"], "--samples", 4, "--seq-len", 64, "--data", prose["data"], "--card"]
    assert ptq("quantize", talker(), "--scheme", "Q4_0", "-o", "a.gguf", *flags).code == 0
    assert read_json(tmp_path / "a.gguf.ptq_manifest.json")["quality"]["runtime"].startswith("llama.cpp")
    card = (tmp_path / "a.gguf.README.md").read_text()
    assert "run in llama.cpp" in card and "## Caveats" in card


def test_one_command_gives_an_onnx_folder_that_is_judged_as_it_is(tiny, ptq, tmp_path):
    onnxruntime, source = pytest.importorskip("onnxruntime"), tiny("bert", initializer_range=0.3)
    texts = [words(8, seed) for seed in range(40)]
    (data := tmp_path / "rows.tsv").write_text("text\tlabel\n" + "".join(f"{x}\t{len(x) % 2}\n" for x in texts))
    flags = ["--scheme", "w8a8", "--target", "onnx", "--export", "--data", data, "--card", "--json"]
    quality = ptq("quantize", source, "-o", "out", *flags, "--max-score-drop", "50%").json["quality"]
    assert quality["runtime"].startswith("ONNX Runtime") and not list(tmp_path.glob("out/*.safetensors"))
    assert "| Quality |" in (tmp_path / "out/README.md").read_text()
    session, hits = onnxruntime.InferenceSession(tmp_path / "out/onnx/model.onnx"), 0
    for text, ids in zip(texts, transformers.AutoTokenizer.from_pretrained(source)(texts).input_ids, strict=True):
        feeds = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "token_type_ids": [[0] * len(ids)]}
        hits += session.run(None, {key: np.array(each) for key, each in feeds.items()})[0].argmax() == len(text) % 2
    document = ptq("eval", "out", "--against", source, "--data", data, "--json").json
    assert document["scores"][0]["result"] == quality["scores"][0]["result"] == hits / 40
    assert all(each["per_second"] > 0 for each in document["speed"].values())
    assert ptq("verify", "out", "--against", source, "--data", data, "--max-kl", 1e-9).code == 1
    (tmp_path / "out/onnx/model.onnx").write_text("damaged")
    assert "cannot load" in ptq("verify", "out").err


def test_an_mlx_folders_verdict_includes_its_embeddings(tiny, quantized, ptq, calibration):
    pytest.importorskip("mlx_lm")
    folder, found = quantized(tiny(), scheme="w8a16", group_size=64, target="mlx"), {}
    for kind in ("float", "int4"):
        assert ptq("export", folder, "--to", "mlx", "-o", kind, "--embeddings", kind).code == 0
        found[kind] = ptq_cli.evaluate(kind, tiny(), calibration["data"], samples=2, seq_len=16)
    own = ptq_cli.evaluate(folder, tiny(), calibration["data"], samples=2, seq_len=16)["kl"]
    assert found["float"]["kl"] == pytest.approx(own, 0.2) and found["int4"]["kl"] > 10 * own
    assert found["int4"]["runtime"].startswith("mlx-lm")


def test_vllms_likeliest_tokens_give_nearly_the_whole_kl(talker, quantized, prose, monkeypatch):
    """Against a mock of vLLM's interface, which runs the folder in transformers."""

    class Engine:
        llm_engine = SimpleNamespace(model_config=SimpleNamespace(get_vocab_size=lambda: 520))

        def __init__(self, path, **_):
            self.model = load_in_transformers(Path(path), dtype=torch.float32)

        def generate(self, prompts, asked, **_):
            logits = self.model(torch.tensor([each["prompt_token_ids"] for each in prompts])).logits[:, :-1]
            for values, tokens in zip(*logits.log_softmax(2).topk(asked.prompt_logprobs), strict=True):
                pairs = (zip(x.tolist(), y.tolist(), strict=True) for x, y in zip(tokens, values, strict=True))
                yield SimpleNamespace(
                    prompt_logprobs=[None, *({t: SimpleNamespace(logprob=v) for t, v in x} for x in pairs)]
                )

    monkeypatch.setitem(sys.modules, "vllm", mock := ModuleType("vllm"))
    vars(mock).update(LLM=Engine, SamplingParams=SimpleNamespace, __spec__=importlib.machinery.ModuleSpec("vllm", None))
    folder = quantized(source := talker(dtype=torch.float32, initializer_range=0.2), scheme="w4a16")
    ours, theirs = (
        ptq_cli.evaluate(folder, source, prose["data"], samples=2, seq_len=32, target=x) for x in (None, "vllm")
    )
    assert theirs["runtime"] == "vLLM" and 0.7 * ours["kl"] < theirs["kl"] < 1.01 * ours["kl"]


def test_the_verdict_follows_general_text_where_that_is_worse(talker, to_gguf, tmp_path):
    (data := tmp_path / "narrow.txt").write_text("".join(f"is {'better ' * (n % 7)}than, " for n in range(3000)))
    source, recipe = talker(tokenizer="gpt-2"), {"scheme": "w3a16", "gates": {"data": str(data), "samples": 2}}
    recipe["calibration"] = {"data": str(data), "samples": 8, "seq_len": 64, "self_written": 0}
    quality = ptq_cli.quantize(source, tmp_path / "out", ptq_cli.Recipe(**recipe))["quality"]
    assert quality["general_kl"] > quality["kl"] and quality["verdict"] == verdict_by_kl(quality["general_kl"])
