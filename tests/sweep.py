"""Quantizes a tiny model of a family, and holds the result in plain transformers against its float export.

`python tests/sweep.py [FAMILY ...]` does so for every family, and writes docs/architectures.md.
"""

import multiprocessing
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import families
import pytest
import torch
from support import as_printed, save

import ptq_cli
from ptq_cli.base.progress import Progress
from ptq_cli.models.architecture import quietly
from ptq_cli.models.graph import is_expert
from ptq_cli.pipeline.export import export

PORTABLE = "Loads in transformers"


def outcomes(family, folder):
    """What became of the family with no flags, and with data. Raises if a result fails or differs."""
    try:
        model = families.build(family)
    except families.Unbuildable:
        return ["Not tried: transformers cannot build it without further packages"] * 2
    model.save_pretrained(source := folder / "source")
    try:
        type(model).from_pretrained(source)
    except OSError:
        return ["Not tried: transformers cannot load what it saved"] * 2
    try:
        inputs = families.inputs(model)
    except ValueError:
        inputs = None
    plain, records = _outcome(source, folder / "plain", ptq_cli.Recipe(), type(model), inputs)
    if inputs is None:
        return [plain, "Not tried, for want of inputs. Without data only its weights were compared"]
    # With a second scheme, the config has to name its modules.
    dense = [name for name, record in records.items() if record["quantized"] and "expert" not in name]
    recipe = ptq_cli.Recipe(
        scheme="w4a16",
        rules=[{"match": name, "scheme": "w8a16"} for name in dense[-1:]],
        calibration={"data": str(save(folder / "inputs.safetensors", inputs))},
    )
    return [plain, _outcome(source, folder / "calibrated", recipe, type(model), inputs)[0]]


def _outcome(source, output, recipe, model_class, inputs):
    try:
        plan = ptq_cli.quantize(source, output, recipe, dry_run=True)
    except ptq_cli.InputError as error:
        return f"Refused: {error}", {}
    document = ptq_cli.quantize(source, output, recipe, device="cpu", threads=1)
    export(output, "float", exported := output.with_suffix(".float"), Progress())
    _assert_same(as_printed(document["load_with"]), model_class.from_pretrained(exported), inputs)
    unwatched = "; experts get nearest rounding" * _lacks_support(document)
    is_served_only = any(note.startswith("transformers will not load") for note in plan["notes"])
    if plan["layout"] == "compressed-tensors" and not is_served_only:
        ptq_cli.verify(output, target="transformers")
        return PORTABLE + unwatched, plan["tensors"]
    with pytest.raises(ValueError, match=r"ptq_cli\.load"):
        model_class.from_pretrained(output)
    if is_served_only:
        ptq_cli.verify(output, target="vllm")
        return "For vLLM and SGLang: transformers cannot load the experts as separate matrices" + unwatched, plan[
            "tensors"
        ]
    [reason] = (note.partition(": ")[2] for note in plan["notes"] if note.startswith("Only ptq_cli.load"))
    reason = reason.replace(model_class.__name__, "its class")
    return "ptq's layout: " + re.sub(r" \(.*|\.$| of \S+\.\S+", "", reason) + unwatched, plan["tensors"]


def _lacks_support(document):
    """Whether calibration could watch none of the experts."""
    experts = [each for name, each in document["tensors"].items() if is_expert(name) and each["quantized"]]
    return bool(experts) and all("calibration gave it no input" in str(each["fallback"]) for each in experts)


@torch.no_grad()
def _assert_same(model, exported, inputs):
    """`generate` goes first, since a forward pass would unpack the model for it."""
    prompt = {key: value for key, value in (inputs or {}).items() if not key.startswith("decoder_")}
    uses = [lambda each: each.generate(**prompt, max_new_tokens=2), lambda each: each(**inputs)]
    for use in uses if inputs else ():
        try:
            expected = _tensors(use, exported)
        except Exception:
            assert use is uses[0]
            continue
        torch.testing.assert_close(_tensors(use, model), expected, equal_nan=True)
    if not inputs and hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)
    weights = dict(model.named_parameters())
    for name, expected in exported.named_parameters():
        if name not in weights:  # transformers keeps Llama 4's quantized experts apart
            stem, leaves = name.rpartition(".")[0], ["gate_proj", "up_proj"] if "gate" in name else ["down_proj"]
            apart = ([weights[f"{stem}.{number}.{leaf}.weight"] for leaf in leaves] for number in range(len(expected)))
            weights[name] = torch.stack([torch.cat(each).T for each in apart])
        assert torch.equal(weights[name], expected), name


def _tensors(use, model):
    torch.manual_seed(0)
    return [leaf for leaf in torch.utils._pytree.tree_leaves(use(model)) if isinstance(leaf, torch.Tensor)]


def _in_child(family):
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            return family, outcomes(family, Path(folder)), ""
        except BaseException:
            return family, ["FAILED"] * 2, traceback.format_exc()


def main(names):
    torch.set_num_threads(1)
    _in_child("bert")  # so that the forks start with everything imported
    table = defaultdict(list)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for family, (plain, calibrated), failure in pool.map(_in_child, names or sorted(families.CLASSES)):
            print(family, failure or [plain, calibrated], file=sys.stderr, flush=True)
            table[plain, "The same" if calibrated == plain else calibrated].append(family)
    page = Path(__file__).parents[1] / "docs" / "architectures.md"
    lines = [page.read_text().partition("|")[0] + "| With no flags | At 4 bits, with data | Count | Families |"]
    lines.append("|---|---|---|---|")
    for (plain, calibrated), members in sorted(table.items(), key=lambda row: -len(row[1])):
        lines.append(f"| {plain} | {calibrated} | {len(members)} | {', '.join(members)} |")
    (sys.stdout.write if names else page.write_text)("\n".join(lines) + "\n")
    return any("FAILED" in row for row in table)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
