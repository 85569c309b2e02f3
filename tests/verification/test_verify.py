"""A good release passes, and each way of damaging one is named by the check that it belongs to."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import randn, read_json, save_inputs, tiny_model

import ptq_cli
from ptq_cli import CheckError, InputError, Recipe

PEER = Path(__file__).parents[1] / "frozen" / "llm-compressor"
Q, K, DOWN = (f"model.layers.0.{name}_proj" for name in ("self_attn.q", "self_attn.k", "mlp.down"))


def failures(folder, **options):
    try:
        ptq_cli.verify(folder, **options)
    except CheckError as error:
        failed = (check for check in error.document["checks"] if check["status"] == "failed")
        return {check["name"]: " ".join([check["message"], *check["details"]]) for check in failed}
    return {}


@pytest.fixture(scope="module")
def good(tmp_path_factory, tiny, calibration):
    folder, source = tmp_path_factory.mktemp("good") / "release", tiny(dtype=torch.bfloat16, tie_word_embeddings=True)
    rules = [{"match": "*.down_proj", "scheme": "w4a16"}, {"match": "*.o_proj", "scheme": "w8a8-static"}]
    recipe = Recipe(method="mse", scheme="nvfp4", rules=rules, ignore=["*.1.mlp.*"], calibration=calibration)
    ptq_cli.quantize(source, folder, recipe, max_shard_size=120_000, device="cpu")
    return folder, source


class Damage:
    """Changes a release, and hides that from the hashes, as a buggy later step of a pipeline would."""

    def __init__(self, folder):
        self.folder = folder

    def shard(self, name=f"{DOWN}.weight_packed"):
        return next(path for path in sorted(self.folder.glob("*.safetensors")) if name in load_file(path))

    def tensor(self, name, change, beside=None):
        path = self.shard(beside or name)
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        tensors = {key: value.clone() for key, value in load_file(path).items()}
        tensors[name] = change(tensors.get(name))
        save_file({key: value for key, value in tensors.items() if value is not None}, path, metadata)
        if tensors[name] is None and (self.folder / "model.safetensors.index.json").exists():
            self.json("model.safetensors.index.json", lambda index: index["weight_map"].pop(name))
        self.rehash()

    def json(self, name, change):
        change(content := read_json(self.folder / name))
        (self.folder / name).write_text(json.dumps(content))

    def config(self, change):
        self.json("config.json", lambda config: change(config["quantization_config"]))
        self.rehash()

    def manifest(self, change):
        self.json("ptq_manifest.json", change)

    def flip(self, path):
        content = bytearray(path.read_bytes())
        content[-100] ^= 1
        path.write_bytes(content)

    def rehash(self):
        def update(manifest):
            for name in manifest["files"]:
                content = (self.folder / name).read_bytes()
                manifest["files"][name] = {"sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content)}
            manifest["summary"]["bytes"] = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))

        if (self.folder / "ptq_manifest.json").exists():
            self.manifest(update)


def first_is(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


def int4(config):
    return next(group for group in config["config_groups"].values() if group["format"] == "pack-quantized")


DAMAGES = {
    "a flipped bit": (lambda d: d.flip(d.shard()), "hashes", "does not match its SHA-256"),
    "a lost shard": (lambda d: d.shard().unlink(), "files", "shards that are missing"),
    "a truncated shard": (lambda d: d.shard().write_bytes(d.shard().read_bytes()[:-9]), "files", "is truncated"),
    "a lost tokenizer": (lambda d: (d.folder / "tokenizer.json").unlink(), "hashes", "tokenizer.json is missing"),
    "a stray shard": (lambda d: shutil.copy(d.shard(), d.folder / "old.safetensors"), "hashes", "not in the manifest"),
    "a lost manifest": (lambda d: (d.folder / "ptq_manifest.json").unlink(), "hashes", "ptq_manifest.json is missing"),
    "a torn manifest": (lambda d: (d.folder / "ptq_manifest.json").write_text('{"a'), "hashes", "not valid JSON"),
    "a file outside": (
        lambda d: d.manifest(lambda m: m["files"].update({"../x": m["files"]["config.json"]})),
        "hashes",
        "outside the folder",
    ),
    "a NaN scale": (
        lambda d: d.tensor(f"{DOWN}.weight_scale", first_is(torch.nan)),
        "values",
        "weight_scale holds NaN",
    ),
    "a NaN FP8 scale": (
        lambda d: d.tensor(f"{Q}.weight_scale", lambda t: first_is(0x7F)(t.view(torch.uint8)).view(t.dtype)),
        "values",
        f"{Q}.weight_scale holds NaN",
    ),
    "an Inf norm": (lambda d: d.tensor("model.norm.weight", first_is(torch.inf)), "values", "model.norm.weight holds"),
    "doubled scales": (lambda d: d.tensor(f"{DOWN}.weight_scale", lambda t: 2 * t), "values", "the manifest says"),
    "a zero input scale": (
        lambda d: d.tensor("model.layers.0.self_attn.o_proj.input_scale", first_is(0)),
        "values",
        "runtimes divide by it",
    ),
    "unequal fused scales": (lambda d: d.tensor(f"{K}.weight_global_scale", lambda t: 2 * t), "fused", "equal scales"),
    "unequal fused inputs": (lambda d: d.tensor(f"{K}.input_global_scale", lambda t: 2 * t), "fused", "input_global"),
    "a lost scale": (lambda d: d.tensor(f"{DOWN}.weight_scale", lambda _: None), "config", "weight_scale is missing"),
    "a lost norm": (lambda d: d.tensor("model.norm.weight", lambda _: None), "tensors", "in no file"),
    "transposed scales": (lambda d: d.tensor(f"{DOWN}.weight_scale", lambda t: t.T.contiguous()), "config", "[2, 128]"),
    "a wrong shape": (lambda d: d.tensor(f"{DOWN}.weight_shape", first_is(64)), "tensors", "holds [64, 256]"),
    "a stray zero point": (
        lambda d: d.tensor(f"{DOWN}.weight_zero_point", lambda _: torch.zeros(1), f"{DOWN}.weight_scale"),
        "config",
        "has no place in",
    ),
    "an entry dropped": (lambda d: d.manifest(lambda m: m["tensors"].pop("model.norm.weight")), "tensors", "no entry"),
    "a flattering summary": (lambda d: d.manifest(lambda m: m["summary"].update(bytes=5)), "tensors", "summary"),
    "ignores a quantized layer": (
        lambda d: d.config(lambda c: c["ignore"].append(DOWN)),
        "config",
        "config ignores it",
    ),
    "targets a float layer": (
        lambda d: d.config(lambda c: (c.update(ignore=["lm_head"]), int4(c)["targets"].append("re:.*down_proj"))),
        "config",
        "1.mlp.down_proj.weight is stored in BF16",
    ),
    "targets the tied head": (
        lambda d: d.config(lambda c: (c["ignore"].remove("lm_head"), int4(c)["targets"].append("Linear"))),
        "config",
        "lm_head has no quantized tensors",
    ),
    "another group size": (lambda d: d.config(lambda c: int4(c)["weights"].update(group_size=64)), "config", "needs"),
    "another width": (
        lambda d: d.config(lambda c: int4(c)["weights"].update(num_bits=8)),
        "config",
        "w8a16 g128 needs",
    ),
    "other activations": (
        lambda d: d.config(lambda c: int4(c).update(input_activations={"strategy": "token", "dynamic": True})),
        "config",
        "and the manifest as",
    ),
    "no status": (lambda d: d.config(lambda c: c.pop("quantization_status")), "config", "quantization_status"),
    "a cache with no scales": (lambda d: d.config(lambda c: c.update(kv_cache_scheme={})), "config", "kv_cache_scheme"),
    "the source's config": (
        lambda d: (d.json("config.json", lambda c: c.pop("quantization_config")), d.rehash()),
        "config",
        "no quantization_config",
    ),
    "shuffled codes": (lambda d: d.tensor(f"{DOWN}.weight_packed", lambda t: t.flip(0)), "errors", "has an SQNR of -"),
    "a changed norm": (lambda d: d.tensor("model.norm.weight", first_is(2)), "source", "differs from the source's"),
    "a flattering SQNR": (
        lambda d: d.manifest(lambda m: m["tensors"][f"{Q}.weight"].update(sqnr_db=40)),
        "errors",
        "the manifest says 40.00",
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_damage_is_named(ptq, tmp_path, good, damage):
    change, check, message = DAMAGES[damage]
    change(Damage(shutil.copytree(good[0], tmp_path / "release")))
    against = ("--against", good[1]) if check in ("source", "errors") else ()
    result = ptq("verify", "release", *against, "--json")
    assert (result.code, result.json["passed"], result.json["error"]["kind"]) == (1, False, "check")
    assert message in failures("release", against=good[1])[check]


def test_the_good_release_passes_and_a_model_card_may_be_added(ptq, tmp_path, good):
    (shutil.copytree(good[0], tmp_path / "release") / "README.md").write_text("A model card")
    result = ptq("verify", "release", "--against", good[1], "--target", "transformers")
    assert (result.code, result.out.count("passed "), "skipped" in result.out) == (0, 10, False)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"scheme": "w3a16", "asymmetric": True, "bias_bits": 8}),
        ("qwen2", {"scheme": "w4a16", "bias_bits": 4, "scales": {"narrow": True}}),
        ("gemma", {"scheme": "w4a16", "transforms": [{"kind": "hadamard"}]}),
        ("qwen2", {"scheme": "w8a8-static", "transforms": [{"kind": "hadamard"}, {"kind": "smooth", "strength": 0.8}]}),
        ("phi3", {"scheme": "w2a16", "method": "realign", "transforms": [{"kind": "equalize", "strength": 0.5}]}),
        ("llama", {"scheme": "w2a16", "method": "awq", "transforms": [{"kind": "equalize", "strength": 0.5}]}),
        ("llama", {"scheme": "fp8", "kv_cache": "fp8"}),
        *(("llama", {"scheme": name}) for name in ("fp8-block", "mxfp4", "mxfp8a16", "fp8-e5m2")),
        *(("llama", {"scheme": "w4a16", "method": name}) for name in ("adaptive", "hqq")),
        *((name, {}) for name in ("gpt2", "resnet", "vit", "t5", "roberta", "mixtral", "gemma3")),
    ],
    ids=str,
)
def test_whatever_ptq_writes_passes(tmp_path, tiny, quantized, family, keys):
    needs_data = keys.get("scheme") in ("fp8", "w8a8-static", "w2a16")
    data = {"data": str(save_inputs(tmp_path / "inputs.safetensors", tiny_model(family)))} if needs_data else None
    source = tiny(family, torch.bfloat16)
    assert failures(quantized(source, calibration=data, **keys), against=source) == {}


def test_another_model_is_not_taken_for_the_source(good, tiny):
    assert "is not the file that was quantized" in failures(good[0], against=tiny())["source"]
    assert "is missing from" in failures(good[0], against=tiny("bert"))["source"]


@pytest.mark.parametrize("name", sorted(path.name for path in PEER.iterdir() if path.is_dir()))
def test_llm_compressors_output_passes_and_can_be_inspected(ptq, name):
    source = PEER.parent / "source"
    assert failures(PEER / name, against=source, target="transformers", gates={"min_sqnr": 10}) == {}
    document = ptq("inspect", PEER / name, "--tensor", "0.mlp.up_proj", "--json").json
    assert (document["summary"]["quantized_tensors"], len(document["scales"])) == (7, 64)
    assert ptq("inspect", PEER / name).out.count("_proj") == 7
    assert ptq("inspect", PEER / name, "--html", "page.html", "--csv", "table.csv").code == 0


@pytest.mark.parametrize("damage", ["a NaN FP8 scale", "unequal fused scales", "a lost scale", "no status"])
def test_damage_to_llm_compressors_output_is_named_too(tmp_path, damage):
    change, check, message = DAMAGES[damage]
    change(Damage(shutil.copytree(PEER / "nvfp4", tmp_path / "release")))
    assert message in failures(tmp_path / "release")[check]


def test_a_smoothed_norm_does_not_excuse_a_wrong_embedding(tmp_path):
    assert "a wrong scale would not show" in str(ptq_cli.verify(PEER / "w8a8-smooth", against=PEER.parent / "source"))
    Damage(shutil.copytree(PEER / "w8a8-smooth", tmp_path / "release")).tensor("model.embed_tokens.weight", torch.neg)
    assert "embed_tokens.weight differs" in failures(tmp_path / "release", against=PEER.parent / "source")["source"]


def test_a_check_whose_reader_has_gone_does_not_pass(good):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ptq_cli", "verify", good[0], "--against", good[1], "--min-sqnr", "99"]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode != 0
    os.close(writer)


def test_gates_that_need_a_manifest_are_refused_without_one():
    for gates in ({"no_fallbacks": True}, {"min_sqnr": 3}):
        with pytest.raises(InputError, match="no ptq manifest"):
            ptq_cli.verify(PEER / "nvfp4", gates=gates)


def test_384_columns_in_groups_of_128_cannot_be_split_in_two(ptq, quantized, planned):
    tensors = {"mlp.down_proj.weight": randn(64, 384), "mlp.up_proj.weight": randn(384, 128)}
    result = ptq("verify", folder := quantized(tensors, scheme="w4a16"), "--tensor-parallel", "2")
    assert (result.code, "384 columns cannot be split into 2 parts" in result.err) == (1, True)
    assert failures(folder, tensor_parallel=3) == {}
    assert failures(quantized(tensors, scheme="w4a16", group_size=64), tensor_parallel=2) == {}
    with pytest.raises(InputError, match="384 columns cannot be split"):
        planned(tensors, scheme="w4a16", tensor_parallel=2)


def test_heads_have_to_divide(tiny, quantized):
    assert failures(folder := quantized(tiny()), tensor_parallel=4) == {}
    assert "4 attention heads" in failures(folder, tensor_parallel=8)["tensor_parallel"]


@pytest.mark.parametrize(
    ("keys", "target", "message"),
    [
        ({"scheme": "w3a16"}, "sglang", "must have 4 or 8 bits"),
        ({"scheme": "w4a16", "group_size": 16}, "vllm", "groups of 32, 64, 128"),
        ({"rules": [{"match": "*.q_proj", "scheme": "w4a16"}]}, "vllm", "fused layers need one scheme"),
        ({"ignore": ["*.v_proj"]}, "sglang", "fused layers need one scheme"),
    ],
    ids=str,
)
def test_verify_and_the_planner_apply_the_same_rules(tiny, quantized, planned, keys, target, message):
    assert message in failures(folder := quantized(tiny(), **keys), target=target)["target"]
    assert failures(folder, target="transformers") == {}
    with pytest.raises(InputError, match=message):
        planned(tiny(), target=target, **keys)


def test_negative_scales_and_our_own_layout_fail_their_targets(tiny, quantized):
    assert "positive scales" in failures(quantized(tiny(), scheme="w4a16"), target="vllm")["target"]
    assert failures(quantized(tiny(), scheme="w4a16", target="vllm"), target="vllm") == {}
    assert "own layout" in failures(quantized(tiny(), target="ptq"), target="transformers")["target"]


def test_what_never_was_a_release_is_bad_input(ptq, tmp_path, tiny, good):
    Damage(shutil.copytree(good[0], tmp_path / "newer")).manifest(lambda manifest: manifest.update(format_version=2))
    for arguments in (("absent",), (tiny(),), ("newer",), (good[0], "--target", "vlm"), (good[0], "--max-kl", "1")):
        assert ptq("verify", *arguments).code == 2
