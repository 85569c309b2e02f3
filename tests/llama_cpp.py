"""llama.cpp's own programs, as the judge of a GGUF file."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import time

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import ptq_cli

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity") and os.environ.get("CI") != "true",
    reason="needs llama.cpp on the PATH, such as conda-forge's",
)


def run(program, model, text, *flags):
    (prompt := model.with_suffix(".txt")).write_bytes(text.encode())
    command = [program, "-m", model, "-f", prompt, "--no-escape", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def quantize(source, mix, *flags):
    """llama-quantize's own file."""
    path = source.with_stem(f"{source.stem}-{mix}")
    subprocess.run(["llama-quantize", *flags, source, path, mix, "1"], check=True, capture_output=True, timeout=300)
    return path


def importance_matrix(model, text, name="imatrix.gguf", *flags):
    flags = ["-c", 64, "-b", 64, "--chunks", 4, "-t", 1, "--no-ppl", "--process-output", *flags]
    run("llama-imatrix", model, text, *flags, "-o", path := model.with_name(name))
    return path


def planned_types(source, mix, *flags):
    """Those that llama-quantize would give the tensors, or None if it lacks a matrix. A real run takes seconds."""
    done = subprocess.run(["llama-quantize", "--dry-run", *flags, source, mix], capture_output=True, errors="replace")
    return None if "will require an imatrix" in done.stderr else re.findall(r"\] +(\S+) .*-> .*\((\w+)\)", done.stderr)


def tensors_in(file):
    """The type and the values of each tensor, as the gguf package decodes them."""
    return {
        each.name: (each.tensor_type.name, np.array(gguf.dequantize(each.data, each.tensor_type)))
        for each in gguf.GGUFReader(file).tensors
    }


def fields_in(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


def token_ids(model, text):
    return json.loads(run("llama-tokenize", model, text, "--ids", "--log-disable").stdout)


def served_embedding(model, text):
    """What llama-server answers, over a socket file in the current folder."""
    place = f"{model.stem}.sock"
    command = ["llama-server", "-m", model, "--embeddings", "--host", place, "-t", "1", "-c", "256", "--log-disable"]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(3000):
                assert server.poll() is None, "llama-server has ended"
                with contextlib.suppress(FileNotFoundError, ConnectionError), socket.socket(socket.AF_UNIX) as line:
                    line.connect(place)
                    (client := http.client.HTTPConnection("localhost")).sock = line
                    client.request("POST", "/v1/embeddings", json.dumps({"input": text}))
                    if (answer := client.getresponse()).status != 503:
                        assert answer.status == 200, answer.read()
                        return json.load(answer)["data"][0]["embedding"]
                time.sleep(0.1)
            raise TimeoutError("llama-server did not start")
        finally:
            server.kill()


def predictions(model, text, length, windows):
    """The windows of tokens that it read, and its log-probabilities for the second half of each.

    They come from its file, since its log may lose the last lines at exit.
    """
    dump = model.with_suffix(".logits")
    flags = ["-c", length, "-b", length, "--chunks", windows, "-t", 1, "--kl-divergence-base", dump]
    run("llama-perplexity", model, text, *flags)
    content = dump.read_bytes()
    _, vocabulary, count = np.frombuffer(content, np.int32, 3, len("_logits_"))
    tokens = np.frombuffer(content, np.int32, count * length, 20).reshape(count, length)
    row = np.dtype([("step", "f4"), ("lowest", "f4"), ("codes", "u2", (vocabulary + vocabulary % 2,))])
    rows = np.frombuffer(content, row, offset=20 + tokens.nbytes).reshape(count, -1)
    log_probs = rows["lowest"][..., None] + rows["step"][..., None] * rows["codes"][..., :vocabulary]
    return torch.tensor(tokens).long(), torch.tensor(log_probs)


@torch.no_grad()
def distance(gguf_file, model, text, length=64, windows=4, first_token=None):
    """The KL from a transformers model to llama.cpp's run of the file, and the ratio of their perplexities."""
    tokens, theirs = predictions(gguf_file, text, length, windows)
    if first_token is not None:
        tokens[:, 0] = first_token
    ours = model(tokens).logits[:, length // 2 : -1].float().log_softmax(-1)
    gain = (ours - theirs).gather(-1, tokens[:, length // 2 + 1 :, None]).mean()
    return float((ours.exp() * (ours - theirs)).sum(-1).mean()), float(gain.exp())


def measured(file, folder, text):
    """`distance`, from the release in `folder`."""
    tokens = AutoTokenizer.from_pretrained(folder)("a").input_ids
    model = ptq_cli.load(folder, dtype=torch.float32)
    return distance(file, model, text, first_token=1 if tokens[0] == 1 else None)
