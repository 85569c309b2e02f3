"""A GGUF file in llama.cpp. llama-perplexity compares it with the original's log-probabilities, which ptq writes."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from ptq_cli.base.errors import CheckError, MachineError
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Dataset, Sample
from ptq_cli.evaluation.runtime import Runtime, Scorer
from ptq_cli.release.figures import figure
from ptq_cli.targets.gguf.float_file import write_float
from ptq_cli.targets.gguf.programs import output_of
from ptq_cli.targets.gguf.reader import read_gguf

PROGRAM = "llama-perplexity"
_FEWEST_TOKENS, _FEWEST_SCORED = 32, 128
# Its file of log-probabilities keeps those within this of the highest, in 16 bits.
_RANGE, _HIGHEST_CODE = 16, 65535
_LAST_FIGURE = "Same top p:"
_BYTES_AT_ONCE = 1 << 31
_FIGURES = {
    "kl": r"Mean +KLD: +(\S+)",
    "kl_standard_error": r"Mean +KLD: +\S+ +\S+ +(\S+)",
    "kl_p99": r"99\.0% +KLD: +(\S+)",
    "top1_agreement": r"Same top p: +(\S+)",
    "perplexity": r"Mean PPL\(Q\) +: +(\S+)",
    "original_perplexity": r"Mean PPL\(base\) +: +(\S+)",
}
_Run = tuple[int, dict[str, float]]
"""A count of predictions, and their figures."""


class LlamaCpp(Runtime):
    @cached_property
    def title(self) -> str:
        build = re.search(r"version: \d+ \((\w+)\)", output_of(PROGRAM, "--version"))
        return f"llama.cpp {build[1]}" if build else "llama.cpp"

    def cannot_run(self, dataset: Dataset, reader: Reader) -> str | None:
        if not (reader.is_causal and "input_ids" in dataset.samples[0].inputs):
            return "scores only language models"
        if any(each.truth for each in dataset.samples):
            return "does not match completions"
        if sum(each.tokens for each in dataset.samples) // 2 < _FEWEST_SCORED:
            return f"needs {2 * _FEWEST_SCORED} tokens to score"
        return super().cannot_run(dataset, reader)

    def scorer(self) -> Scorer:
        return _Perplexity(self)

    def original(self, reader: Reader, scratch: Path) -> Path:
        write_float(reader.folder, path := scratch / "float.gguf")
        return path

    def speed(self, path: Path, batches: list[Batch], scratch: Path) -> dict[str, float]:
        """Tokens that it writes, by llama-bench."""
        flags = ["-m", path, "-p", 0, "-n", 32, "-r", 2, "-t", self.threads, "-o", "json"]
        command, peak = ["llama-bench", *map(str, flags)], 0
        with (scratch / "speed").open("w+") as log:
            process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.DEVNULL)
            while process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    peak = max(peak, process.memory_info().rss)
                    process.wait(0.02)
        if process.returncode:
            raise MachineError(f"llama-bench failed on {path.name}, with exit {process.returncode}.")
        speed = json.loads((scratch / "speed").read_text(errors="replace"))[0]["avg_ts"]
        return {"tokens_per_second": figure(speed), "memory_bytes": peak}


class _Perplexity(Scorer):
    """It scores the second half of each window, whose first token it replaces if the model wants one of its own."""

    def __init__(self, runtime: LlamaCpp) -> None:
        self._runtime, self._file = runtime, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._is_whole = False
        self._tokens: list[Tensor] = []
        self._runs: list[_Run] = []

    def windows(self, dataset: Dataset) -> Dataset:
        """It needs windows of one length, so shorter samples are joined."""
        tokens = torch.cat([each.inputs["input_ids"] for each in dataset.samples])
        self._length = max(*(each.tokens for each in dataset.samples), _FEWEST_TOKENS)
        windows = tokens[: len(tokens) - len(tokens) % self._length].view(-1, self._length).clone()
        stated = {key: each.value for key, each in read_gguf(self._runtime.path).metadata.items()}
        if stated.get("tokenizer.ggml.add_bos_token", stated.get("tokenizer.ggml.model") == b"llama"):
            windows[:, 0] = stated.get("tokenizer.ggml.bos_token_id", 1)
        self._vocabulary = len(stated["tokenizer.ggml.tokens"])
        return replace(dataset, samples=[Sample({"input_ids": each}) for each in windows])

    def add(self, batch: Batch, logits: Iterable[Tensor]) -> None:
        start, length, size = 0, self._length, self._vocabulary
        for piece in logits:
            places = torch.arange(start, start := start + len(piece)) % length
            rows = piece.cpu()[(places >= length // 2) & (places < length - 1), :size].float().log_softmax(dim=1)
            highest = rows.amax(dim=1, keepdim=True)
            lowest = torch.maximum(rows.amin(dim=1, keepdim=True), highest - _RANGE)
            step = ((highest - lowest) / _HIGHEST_CODE).clamp(min=1e-30)
            codes = np.zeros((len(rows), 4 + size + size % 2), np.uint16)
            codes[:, :4] = torch.cat([step, lowest], dim=1).numpy().view(np.uint16)
            codes[:, 4 : 4 + size] = ((rows - lowest) / step).round().clamp(0, _HIGHEST_CODE).numpy()
            self._file.write(codes.data)
        self._tokens += batch.inputs["input_ids"]
        if self._file.tell() > _BYTES_AT_ONCE:
            self._runs.append(self._score(self._runtime))
            self._tokens = []
            self._file.truncate(self._file.seek(0))

    def _score(self, runtime: Runtime) -> _Run:
        length = self._length
        with tempfile.TemporaryDirectory() as folder:
            with (base := Path(folder, "logits")).open("wb") as file:
                head = np.array([length, self._vocabulary, len(self._tokens), *torch.cat(self._tokens).tolist()], "<i4")
                file.write(b"_logits_" + head.tobytes())
                self._file.seek(0)
                shutil.copyfileobj(self._file, file)
            flags = ["-c", length, "-b", length, "-t", runtime.threads, "--no-warmup", "--kl-divergence-base", base]
            log = output_of(PROGRAM, "-m", runtime.path, "--kl-divergence", *flags, ending=_LAST_FIGURE)
            if _LAST_FIGURE not in log:
                raise MachineError(f"{PROGRAM} printed no figures. --target ptq measures without it.")
        found = {
            key: float(match[1]) if (match := re.search(form, log)) else math.nan for key, form in _FIGURES.items()
        }
        if not math.isfinite(found["kl"]):
            raise CheckError("The quantized model's outputs hold NaN or Inf. Do not ship it.")
        return len(self._tokens) * (length - 1 - length // 2), found

    def figures(self) -> dict[str, Any]:
        self._is_whole = not self._runs
        return self._figures([*self._runs, self._score(self._runtime)] if self._tokens else self._runs)

    def figures_of(self, other: Runtime) -> dict[str, Any] | None:
        return self._figures([self._score(other)]) if self._is_whole else None

    @staticmethod
    def _figures(runs: list[_Run]) -> dict[str, Any]:
        counts = np.array([count for count, _ in runs])
        shares, by_run = counts / counts.sum(), {key: np.array([x[key] for _, x in runs]) for key in _FIGURES}
        means = {key: np.exp(shares @ np.log(x)) if "perplexity" in key else shares @ x for key, x in by_run.items()}
        means["kl_standard_error"] = np.linalg.norm(shares * by_run["kl_standard_error"])
        means["top1_agreement"] /= 100
        figures = {key: figure(max(each, 0)) for key, each in means.items()}
        return {"kind": "language model", "predictions": int(counts.sum()), **figures}
