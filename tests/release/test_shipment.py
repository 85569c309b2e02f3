"""A release and its exports hold the model's own files, and nothing else that lay beside it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import sentence_transformers
import transformers
from sentence_transformers.sentence_transformer import modules
from support import edit_json, read_json, save_embedder

import ptq_cli
from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.companions import is_reserved, runtime_files

PRIVATE = [".env", "train.jsonl", "train.py", "training_args.bin", "trainer_state.json", "all_results.json"]
PRIVATE += ["logs/run.txt", "data/vocab.txt", "wandb/config.json", "checkpoint-5/tokenizer.json", "calibration.json"]
PRIVATE += ["license_key.txt", "old_tokenizer/tokenizer.json", "ds_config.json", "notes.md", "pytorch_model.bin"]
OWN = {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "LICENSE.txt"}
WRITTEN = {"config.json", "model.safetensors", "ptq_manifest.json"}


def put(folder, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "{}")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def copied(source, **options):
    return set(ptq_cli.quantize(source, source.parent / "unwritten", dry_run=True, **options)["copied"])


@pytest.fixture
def source(tiny, tmp_path):
    return put(shutil.copytree(tiny(), tmp_path / "trained"), [*PRIVATE, "LICENSE.txt"])


def test_a_trainers_folder(ptq, source):
    plan = " ".join(ptq("quantize", source, "--dry-run").out.split())
    assert f"ship with it: {', '.join(sorted(OWN))} {len(PRIVATE)} other files stay behind" in plan
    document = ptq("quantize", source, "-o", "out", "--json").json
    assert names_in("out") == OWN | WRITTEN
    assert (set(document["copied"]), document["left_behind"]) == (OWN, len(PRIVATE))


@pytest.mark.parametrize(
    ("pattern", "added"),
    [
        ("notes.md", {"notes.md"}),
        ("./logs/", {"logs/run.txt"}),
        ("train.*", {"train.py", "train.jsonl"}),
        (r"re:data/.*\.txt", {"data/vocab.txt"}),
        (".env", {".env"}),
        ("*", set(PRIVATE) - {".env", "pytorch_model.bin"}),
        ("re:.*", set(PRIVATE) - {".env", "pytorch_model.bin"}),
    ],
)
def test_include(source, pattern, added):
    assert copied(source, include=[pattern]) == OWN | added


def test_include_on_the_command_line(ptq, source):
    for pattern, cause in {
        "note.md": "'notes.md'",
        "../trained/*": "no file",
        "re:(": "regex",
        "model.*": "own",
    }.items():
        done = ptq("quantize", source, "--include", pattern, "-o", "out")
        assert done.code == 2 and cause in done.err and not Path("out").exists()
    assert "one file" in ptq("quantize", source, "--include", "notes.md", "-o", "a.gguf").err
    assert ptq("quantize", source, "--include", "notes.md", "--include", "logs", "-o", "out").code == 0
    assert names_in("out") == OWN | WRITTEN | {"notes.md", "logs/run.txt"} and ptq("verify", "out").code == 0
    assert ptq("export", "out", "--to", "float", "--include", "x", "-o", "float").code == 2
    assert ptq("export", "out", "--to", "float", "--include", "logs", "-o", "float").code == 0
    assert names_in("float") == OWN | {"config.json", "model.safetensors", "logs/run.txt"}


def test_references_are_followed_but_not_out_of_the_folder(source, tmp_path):
    code = {
        "modeling_x.py": "from .layers import attention\nfrom . import rope\nimport json, wandb\n"
        "table = open(config.table)\nload_dotenv('.env')\nx = '../outside.txt', 'training_args.bin', 'logs'\n"
        "if __name__ == '__main__':\n    import train\n    open('train.jsonl')\n",
        "layers/__init__.py": "",
        "layers/attention.py": "from ..norms import Norm\nfilters = here / 'assets' / 'mel.npz'",
        "norms.py": "from .modeling_x import table",
        "rope.py": "",
        "tokenization_x.py": "NAMES = {'vocab_file': 'x.vocab'}",
        "pipeline_x.py": "",
    }
    data = ["assets/mel.npz", "x.vocab", "table.bin", "stats.npy", "tokenizer.4.0.json", "terms.pdf"]
    put(source, code | {"README.md": "---\nlicense_link: terms.pdf\n---\n"})
    put(source, [*data, "assets/other.npz", "layers/unused.py", "json.py"])
    put(tmp_path, ["outside.txt"])
    settings = {"auto_map": {"AutoModel": "modeling_x.X"}, "custom_pipelines": {"x": {"impl": "pipeline_x.P"}}}
    settings |= {"table": "table.bin", "stats_file": "stats.npy", "train_file": "train.jsonl", "note": "notes.md"}
    settings |= {"input_file": "data/vocab.txt"}
    edit_json(source / "config.json", **settings, a_file="../outside.txt", b_file=str(tmp_path / "outside.txt"))
    classes = {"AutoTokenizer": ["me/x--tokenization_x.X", None]}
    edit_json(source / "tokenizer_config.json", auto_map=classes, fast_tokenizer_files=["tokenizer.4.0.json"])
    assert copied(source) == OWN | {*code, *data, "README.md"}


def test_links(source, tmp_path):
    put(tmp_path, ["base/vocab.txt", f"blobs/{'0a' * 20}", "id_rsa", ".docker/config.json"])
    (source / "vocab.txt").symlink_to("../base/vocab.txt")
    (source / "merges.txt").symlink_to(f"../blobs/{'0a' * 20}")
    (source / "circle").symlink_to("circle")
    (source / "up").symlink_to(".")
    assert copied(source) == OWN | {"vocab.txt", "merges.txt"}
    modules = [{"path": path, "type": "Pooling"} for path in ("1_Pooling", "../.docker", "../base")]
    put(source, {"modules.json": json.dumps(modules)})
    assert copied(source) == OWN | {"vocab.txt", "merges.txt", "modules.json"}
    for name, target in (("NOTICE", "../id_rsa"), ("NOTICE", ".env"), ("1_Pooling", "../.docker")):
        (source / name).symlink_to(target)
        with pytest.raises(ptq_cli.InputError, match="may be private"):
            copied(source)
        (source / name).unlink()


def test_every_name_that_transformers_gives_a_file(tmp_path):
    names, root = set(), Path(transformers.__file__).parent
    for path in root.rglob("tokenization_*.py"):
        for table in re.findall(r"(?:VOCAB_FILES_NAMES|vocab_files_names) = \{(.*?)\}", path.read_text(), re.S):
            names |= set(re.findall(r': "([^"]+)"', table))
    for path in root.glob("models/*/processing_*.py"):
        for arguments in re.findall(r"Mixin\):.*?def __init__\((.*?)\):", path.read_text(), re.S):
            names |= {f"{each}/tokenizer.json" for each in re.findall(r"\b\w+_tokenizer\b", arguments)}
    for module in (transformers.utils, transformers.tokenization_utils_base):
        pattern = r"\w*(TOKEN|PROCESSOR|EXTRACTOR|GENERATION|TEMPLATE)\w*_(NAME|FILE)"
        names |= {value for key, value in vars(module).items() if re.fullmatch(pattern, key)}
    names -= {"audio_tokenizer/tokenizer.json"}  # a model, which the processor's config names by its id
    for path in Path(sentence_transformers.__file__).parent.rglob("*.py"):
        names |= set(re.findall(r'"(\w[\w-]*config(?:_sentence_transformers)?\.json)"', path.read_text()))
    assert len(names) > 40 and {name for name in names if not is_reserved(name)} == runtime_files(put(tmp_path, names))


def test_all_that_sentence_transformers_saves(tmp_path):
    routes = [[modules.Dense(32, 8), modules.LayerNorm(8)] for _ in "qd"]
    after = (
        modules.Pooling(64),
        modules.Dense(64, 32),
        modules.Router.for_query_document(*routes),
        modules.Normalize(),
    )
    saved = names_in(folder := save_embedder(tmp_path / "embedder", *after))
    put(folder, [*PRIVATE, "2_Dense/train.jsonl", "2_Dense/pytorch_model.bin", "eval/results.csv", "9_Old/config.json"])
    assert copied(folder) == saved - WRITTEN and any(name.count("/") == 2 for name in saved)


@pytest.fixture
def stored(ptq, source, tmp_path):
    """A release as the first version of ptq wrote it, with all that lay beside its source."""
    put(source, {"modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"})
    assert ptq("quantize", source, "-o", "stored").code == 0
    folder = put(tmp_path / "stored", private := PRIVATE[:-1])
    files = {name: {"sha256": sha256(folder / name), "bytes": 2} for name in private}
    edit_json(folder / "ptq_manifest.json", files=read_json(folder / "ptq_manifest.json")["files"] | files)
    assert ptq("verify", folder).code == 0
    return folder


@pytest.mark.parametrize("to", ["float", "mlx"])
def test_an_export_leaves_a_stored_releases_private_files(ptq, stored, to):
    assert ptq("export", stored, "--to", to, "-o", "export", "--json").json["left_behind"] == len(PRIVATE) - 1
    assert names_in("export") == OWN | {"config.json", "model.safetensors", "modules.json", "1_Pooling/config.json"}


def test_verify_misses_only_what_a_runtime_reads(ptq, stored):
    for name in PRIVATE[:-1]:
        (stored / name).unlink()
    assert ptq("verify", stored).code == 0
    for name in ("tokenizer.json", "1_Pooling/config.json", "modules.json", "model.safetensors", "config.json"):
        aside = (stored / name).rename(stored.parent / "aside")
        assert f"{name} is missing" in ptq("verify", stored).err
        aside.rename(stored / name)
    put(stored, ["additional_chat_templates/tools.jinja"])
    assert "a runtime may read it" in ptq("verify", stored).err


def test_no_export_of_a_release_that_lacks_its_adapter(ptq, stored):
    files = read_json(stored / "ptq_manifest.json")["files"]
    edit_json(stored / "ptq_manifest.json", files=files | {"adapter_config.json": files[".env"]})
    done = ptq("export", stored, "--to", "float", "-o", "export")
    assert done.code == 2 and "lacks its source's adapter" in done.err and not Path("export").exists()
