"""ptq's ONNX exports beside ONNX Runtime's own quantizers: error on held-out data, file size and speed.

    python benchmarks/onnx_models.py embeddings --calib TEXT --test SENTENCES.tsv --work DIR
    python benchmarks/onnx_models.py images --calib FOLDER --test FOLDER --work DIR

The peers start from the float graph that torch's exporter gives. Errors are against the original in torch.
"""

import argparse
import csv
import logging
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from PIL import Image
from processes import local_model

import ptq_cli
from ptq_cli.base.progress import Progress
from ptq_cli.pipeline.export import export
from ptq_cli.targets.onnx.graphs import Graph
from ptq_cli.targets.onnx.trace import write_graph
from ptq_cli.targets.onnx.weights import OnnxWeights

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
BATCH, SENTENCES, TIMED_BATCHES, ROUNDS = 16, 256, 2, 5


def float_graph(model, batches, output, path):
    def run(model, inputs):
        return {output: model(**inputs)[output]}

    traced = {name: each[:2, :9] if each.ndim == 2 else each[:2] for name, each in batches[0].items()}
    if not path.exists():
        write_graph(model, Graph(path.name, run, traced, batches[0]), OnnxWeights(), [output], path)
        plain = onnx.load(path)
        del plain.graph.value_info[:]  # the peers infer shapes again, and stop at those of folded constants
        onnx.save(plain, path)
    return path


def ours(source, name, arguments, **keys):
    release, folder = arguments.work / name, arguments.work / f"{name}-onnx"
    if not release.exists():
        recipe = ptq_cli.Recipe(target="onnx", calibration={"data": arguments.calib}, **keys)
        ptq_cli.quantize(source, release, recipe, threads=arguments.threads)
    if not folder.exists():
        export(release, "onnx", folder, Progress(), unsigned=False)
    return folder / "onnx" / "model.onnx"


def compare(files, batches, threads, figure):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in files.items()}
    feeds = [{name: each.numpy() for name, each in batch.items()} for batch in batches]
    seconds = dict.fromkeys(files, np.inf)
    for name in [*files] * ROUNDS:
        start = time.perf_counter()
        for feed in feeds[:TIMED_BATCHES]:
            sessions[name].run(None, feed)
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    for name, session in sessions.items():
        found = figure([torch.from_numpy(session.run(None, feed)[0]) for feed in feeds])
        speed, size = seconds["float"] / seconds[name], files[name].stat().st_size / 1e6
        print(f"{name:28}{size:7.2f} MB{speed:6.2f} times float's speed  {found}", flush=True)


def embeddings(arguments):
    source, work = local_model(MINILM), arguments.work
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(source, attn_implementation="eager"),
        transformers.AutoTokenizer.from_pretrained(source),
    )
    with Path(arguments.test).open(encoding="utf-8") as file:
        texts = [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)][:SENTENCES]
    batches = [
        dict(tokenizer(texts[i : i + BATCH], padding=True, return_tensors="pt")) for i in range(0, len(texts), BATCH)
    ]

    def pooled(states):
        return torch.cat(
            [(each * batch["attention_mask"][..., None]).sum(1) for each, batch in zip(states, batches, strict=True)]
        )

    with torch.no_grad():
        expected = pooled([model(**batch).last_hidden_state for batch in batches])
    files = {"float": float_graph(model, batches, "last_hidden_state", work / "minilm.onnx")}
    files |= {"quantize_dynamic": work / "dynamic.onnx", "MatMulNBitsQuantizer": work / "nbits.onnx"}
    quantization.quantize_dynamic(files["float"], files["quantize_dynamic"])
    peer = MatMulNBitsQuantizer(str(files["float"]))
    peer.process()
    peer.model.save_model_to_file(str(files["MatMulNBitsQuantizer"]))
    files |= {
        f"ptq {scheme}": ours(source, f"minilm-{scheme}", arguments, scheme=scheme, keep_dtype="fp16")
        for scheme in ("w8a8", "w4a16")
    }

    def error(states):
        return f"1 - cosine {(1 - torch.cosine_similarity(pooled(states).double(), expected.double())).mean():.5f}"

    compare(files, batches, arguments.threads, error)


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._feeds = ({"pixel_values": each[None].numpy()} for batch in batches for each in batch["pixel_values"])

    def get_next(self):
        return next(self._feeds, None)


def images(arguments):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    source, work = local_model(RESNET), arguments.work
    model, processor = (
        transformers.AutoModelForImageClassification.from_pretrained(source),
        AutoImageProcessor.from_pretrained(source),
    )

    def batches_of(folder):
        pixels = processor(
            [Image.open(path).convert("RGB") for path in sorted(Path(folder).iterdir())], return_tensors="pt"
        )
        return [{"pixel_values": each} for each in pixels["pixel_values"].split(4)]

    batches = batches_of(arguments.test)
    with torch.no_grad():
        expected = torch.cat([model(**batch).logits for batch in batches]).argmax(dim=1)
    files = {"float": float_graph(model, batches, "logits", work / "resnet.onnx")}
    for name, per_channel in (("quantize_static", False), ("quantize_static, per channel", True)):
        files[name] = work / f"static-{per_channel}.onnx"
        if not files[name].exists():
            feeds, kind = Feeds(batches_of(arguments.calib)), quantization.QuantType.QUInt8
            quantization.quantize_static(
                files["float"], files[name], feeds, per_channel=per_channel, activation_type=kind
            )
    files["ptq w8a8-static"] = ours(source, "resnet", arguments, scheme="w8a8-static")

    def agreement(logits):
        return f"top class agrees for {int((torch.cat(logits).argmax(dim=1) == expected).sum())} of {len(expected)}"

    compare(files, batches, arguments.threads, agreement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("embeddings", "images"))
    parser.add_argument("--calib", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--work", type=Path, required=True, help="It keeps the models, for the next run.")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    {"embeddings": embeddings, "images": images}[arguments.kind](arguments)


if __name__ == "__main__":
    main()
