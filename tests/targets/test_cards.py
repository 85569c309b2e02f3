"""Cards of fine-tunes and exports, the files beside a GGUF file, and steps that must not withhold a result."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import as_printed, edit_json, logits, read_json, relative_error

import ptq_cli
from ptq_cli.base.locks import try_lock

TYPED = """---
license: mit
tags:
- 3.10
- '1.0'
- no
language: [no, en]
version: 007
released: 2024-01-02T03:04:05Z
widget:
- text: /imagine 1_000
---
Mine.
"""


def code_in(card, language="python"):
    return [each.content for each in MarkdownIt().parse(card.text) if each.info == language]


@pytest.fixture
def source(tiny, tmp_path):
    (shutil.copytree(tiny(), tmp_path / "model") / "README.md").write_text(TYPED)
    return tmp_path / "model"


def test_values_stay_as_typed(ptq, source):
    assert ptq("quantize", source, "--card", "-o", "out").code == 0
    added = "- quantized\n- ptq\n- compressed-tensors\n"
    assert Path("out/README.md").read_text().startswith(TYPED.replace("- no\n", f"- no\n{added}").partition("\n---")[0])


@pytest.mark.parametrize("flags", [[], ["--card"], ["--base-model", "me/base", "--name", "Pirate"]], ids=str)
def test_a_merged_fine_tune(ptq, tiny, tmp_path, flags):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained("trained")
    with Path("trained/README.md").open("a") as file:
        file.write(f"A fine-tuned version of [{tiny()}](https://huggingface.co/{tiny()}).")
    Path("trained/.env").write_text("secret")
    Path("trained/notes.md").write_text("public")
    assert (
        ptq("quantize", "trained", *flags, "--include", "notes.*", "-o", "out").code == 0
        and ptq("verify", "out").code == 0
    )
    card = ModelCard.load(Path("out/README.md"))
    assert not re.search(f"{tiny().parent}|library_name|base_model:adapter", str(card))
    assert card.data.base_model_relation == "finetune" and not Path("out/.env").exists()
    assert Path("out/notes.md").read_text() == "public"
    named = "--name" in flags
    assert card.data.base_model == ("me/base" if named else None)
    assert card.text.strip().startswith(
        "# Pirate\n\nThis is a fine-tune of [me/base]" if named else "# out\n\nThis is a fine-tune,"
    )


@pytest.mark.parametrize("to", ["float", "mlx", "onnx"])
def test_an_export_has_its_own_card(ptq, source, to):
    assert ptq("quantize", source, "--card", "--base-model", "me/model", "-o", "out").code == 0
    size = re.search(r"Wrote export: ([\d.]+ \w+)", ptq("export", "out", "--to", to, "-o", "export").out)[1]
    card = ModelCard.load(Path("export/README.md"))
    assert f"| Size | {size} |" in card.text and card.text.count("quantized with ptq") == card.text.count("Mine.") == 1
    assert (card.data.base_model, card.data.license) == ("me/model", "mit") and "- 3.10\n" in Path(
        "export/README.md"
    ).read_text()
    assert "compressed-tensors" not in card.data.tags and "sglang" not in card.text
    if to == "float":
        assert relative_error(logits(as_printed(code_in(card))), logits(ptq_cli.load("out"))) < 1e-5
    elif to == "onnx":
        assert as_printed(code_in(card)).get_outputs()[0].name == "logits"
    else:
        assert card.data.library_name == "mlx" and "mlx_lm.generate --model export" in code_in(card, "sh")[0]


def test_the_files_beside_a_gguf_file(ptq, talker):
    source = talker()
    card, manifest = Path("a.gguf.README.md"), Path("a.gguf.ptq_manifest.json")

    def name():
        return gguf.GGUFReader("a.gguf").fields["general.name"].contents()

    card.write_text("mine")
    refused = ptq("quantize", source, "-o", "a.gguf", "--card")
    assert refused.code == 2 and "--force" in refused.err and card.read_text() == "mine"
    assert ptq("quantize", source, "-o", "a.gguf", "--force").code == 0 and card.read_text() == "mine"
    assert ptq("quantize", source, "-o", "a.gguf", "--card", "--force", "--name", "Pirate").code == 0
    assert "# Pirate\n" in card.read_text() and name() == "Pirate"
    assert ptq("quantize", source, "-o", "a.gguf", "--scheme", "Q4_0", "--force").code == 0 and not card.exists()

    Path("a.gguf").unlink()
    assert ptq("quantize", source, "--card", "--scheme", "w4a16", "--group-size", 32, "-o", "out").code == 0
    assert ptq("export", "out", "--to", "gguf", "-o", "a.gguf", "--name", "Parrot").code == 0
    assert not manifest.exists() and "llama-cli -m a.gguf" in card.read_text() and name() == "Parrot"
    Path("a.gguf").unlink()
    assert ptq("export", "out", "--to", "gguf", "-o", "a.gguf").code == 2 and "# Parrot" in card.read_text()
    assert "no slash" in ptq("quantize", source, "--name", "../x").err


@pytest.mark.parametrize(
    "step", ["pipeline.quantize.release_uses", "report.card.Card.write", "targets.target.loading_lines"]
)
def test_no_optional_step_withholds_the_result(ptq, source, monkeypatch, step):
    monkeypatch.setattr(f"ptq_cli.{step}", lambda *_, **__: 1 / 0)
    done = ptq("quantize", source, "--card", "-o", "out")
    assert done.code == 0 and "is left out: ZeroDivisionError" in done.err and ptq("verify", "out").code == 0


def test_nothing_stays_where_an_open_file_cannot_be_deleted(ptq, tiny, tmp_path, monkeypatch):
    """As on Windows."""
    opened, open_file, unlink = [], Path.open, Path.unlink

    def unlink_if_closed(path, **options):
        if any(file.name == str(path) and not file.closed for file in opened):
            raise PermissionError(13, "in use")
        unlink(path, **options)

    source = tiny()
    monkeypatch.setattr(Path, "open", lambda *a, **k: opened.append(open_file(*a, **k)) or opened[-1])
    monkeypatch.setattr(Path, "unlink", unlink_if_closed)
    assert ptq("quantize", source, "-o", "out").code == 0 and [each.name for each in tmp_path.iterdir()] == ["out"]
    with try_lock(tmp_path / "work" / "lock") as first, try_lock(tmp_path / "work" / "lock") as second:
        assert first and not second
    assert not (tmp_path / "work").exists()


def test_the_release_script_leaves_no_report_of_an_earlier_run(tmp_path):
    (reports := tmp_path / "out-reports").mkdir()
    for name in ("report.html", "layers.csv", "verify.xml", "diff.md", "gates.md", "gates.xml"):
        (reports / name).write_text("all green")
    script = Path(__file__).parents[2] / "examples" / "release.sh"
    path = {"PATH": f"{os.environ['PATH']}:{Path(sys.executable).parent}"}
    done = subprocess.run(
        [script, "./absent", "absent.yaml", "out"], cwd=tmp_path, env=os.environ | path, capture_output=True
    )
    assert done.returncode == 2 and not any("all green" in each.read_text() for each in reports.iterdir())


def test_a_stored_card_gives_an_export_no_local_path(ptq, tiny):
    assert ptq("quantize", tiny(), "-o", "out").code == 0
    metadata = "library_name: peft\ntags:\n- base_model:adapter:/home/alice/base\ndatasets: [~/secret/rows, me/rows]"
    for text in ("From /home/alice/base.", "# out\n\nThis is out, quantized with ptq 0.1.0."):
        Path("out/README.md").write_text(f"---\n{metadata}\n---\n{text}")
        shutil.rmtree("float", ignore_errors=True)
        assert ptq("export", "out", "--to", "float", "-o", "float").code == 0
        card = ModelCard.load(Path("float/README.md"))
        assert not re.search("alice|secret|peft", str(card)) and card.data.datasets == ["me/rows"]


def test_no_config_ships_the_path_that_the_source_was_loaded_from(ptq, talker):
    paths = {"_name_or_path": "/home/alice/run"}
    assert ptq("quantize", talker(config=paths | {"inner_config": paths | {"size": 1}}), "-o", "out").code == 0
    config = Path("out/config.json")
    assert "alice" not in config.read_text() and read_json(config)["inner_config"] == {"size": 1}
    edit_json(config, **paths, inner_config=paths)  # as earlier versions left it
    for to in ("float", "mlx"):
        assert ptq("export", "out", "--to", to, "-o", to).code == 0
        assert "alice" not in Path(to, "config.json").read_text()
