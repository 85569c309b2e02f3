"""Several sizes in one command."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from llama_cpp import distance, fields_in, needs_llama_cpp, tensors_in
from support import load_in_transformers, read_json

import ptq_cli
from ptq_cli.calibration import sequential, tables, teacher
from ptq_cli.calibration.statistics.gradients import GradientMoments
from ptq_cli.formats.mixes import usual_ladder
from ptq_cli.release.journal import Journal
from ptq_cli.release.ladder import Size
from ptq_cli.release.manifest import QualityRecord
from ptq_cli.report import ladder as report

SMALL = {"hidden_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}


@pytest.fixture
def run(ptq, talker, cache):
    source = talker(**SMALL)

    def command(schemes, *flags, output="out"):
        return ptq("quantize", source, "--name", "M", "--scheme", schemes, "-o", output, *flags)

    command.source = source
    return command


@pytest.fixture
def calib(prose):
    return "--calib", prose["data"], "--samples", 8, "--seq-len", 64, "--self-written", 0


@pytest.fixture
def calls_of(monkeypatch):
    def count(owner, name):
        counted, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: counted.append(1) or function(*x))
        return counted

    return count


@pytest.fixture
def passes(calls_of):
    return calls_of(teacher.BackwardReplay, "backpropagate")


@pytest.fixture
def equals_its_own_run(run, calib, tmp_path, cache):
    def check(size):
        for each in cache.iterdir():
            each.unlink()
        assert run(size, *calib, output=f"{size}.gguf").code == 0
        files = tmp_path / f"{size}.gguf", tmp_path / "out" / f"M-{size}.gguf"
        records = [read_json(Path(f"{each}.ptq_manifest.json"))["tensors"] for each in files]
        return files[0].read_bytes() == files[1].read_bytes() and records[0] == records[1]

    return check


def names_in(folder):
    return sorted(each.name for each in folder.iterdir() if "manifest" not in each.name)


def test_sizes_share_one_pass_and_one_card_and_equal_their_own_runs(run, calib, passes, tmp_path, cache):
    assert run("Q3_K_M,IQ2_M,BF16", *calib, "--card", "--base-model", "some/base").code == 0
    out, files = tmp_path / "out", ["M-BF16.gguf", "M-IQ2_M.gguf", "M-Q3_K_M.gguf"]
    assert names_in(out) == [*files, "README.md", "kl.svg", "ptq_ladder.json"]
    stamps = [(out / name).stat().st_mtime_ns for name in files]

    added = run("Q3_K_M,Q5_K_M", *calib, "--json").json
    assert (len(passes), stamps) == (1, [(out / name).stat().st_mtime_ns for name in files])
    assert list(added["sizes"]) == ["iq2-m", "q3-k-m", "q5-k-m", "bf16"]
    card, kls = (out / "README.md").read_text(), [each["quality"]["kl"] for each in list(added["sizes"].values())[:3]]
    assert kls == sorted(kls, reverse=True) and all(f"| {kl:.3g} |" in card for kl in kls)
    assert "base_model: some/base" in card and "Which to pick" in card
    assert {"IQ2_M", "Q3_K_M", "Q5_K_M"} <= set(ElementTree.parse(out / "kl.svg").getroot().itertext())
    assert not any(str(tmp_path).encode() in each.read_bytes() for each in out.iterdir())
    assert not list(tmp_path.glob(".ptq*"))

    for each in cache.iterdir():
        each.unlink()
    for name in ("Q3_K_M", "Q5_K_M"):
        alone = run(name, *calib, "--json", output=f"{name}.gguf").json
        assert (tmp_path / f"{name}.gguf").read_bytes() == (out / f"M-{name}.gguf").read_bytes()
        assert alone["quality"] == read_json(out / f"M-{name}.gguf.ptq_manifest.json")["quality"]
        assert ptq_cli.verify(out / f"M-{name}.gguf")["passed"]


def test_one_pass_serves_a_list_in_any_order(run, calib, passes):
    assert (run("Q8_0,Q4_0,Q5_K_M", *calib).code, len(passes)) == (0, 1)


def test_a_mix_that_is_added_later_only_measures(run, calib, calls_of, equals_its_own_run):
    hessians = calls_of(GradientMoments, "costs")
    assert run("Q4_0,BF16", *calib).code == 0 and hessians
    hessians.clear()
    assert run("Q4_0,Q3_K_M", *calib).code == 0 and not hessians
    assert equals_its_own_run("Q3_K_M")


def test_sizes_that_give_the_head_one_type_round_it_once(run, calib, calls_of, equals_its_own_run, tmp_path):
    sizes, rounded = ["Q4_0", "Q5_0", "Q8_0"], calls_of(tables, "solve_together")
    assert run(",".join(sizes), *calib).code == 0
    together = len(rounded)
    assert all(map(equals_its_own_run, sizes))
    assert len(rounded) - together == together + 1


def test_a_size_without_feedback_takes_its_part_of_the_pass_and_leaves_the_rest(run, calib, passes, tmp_path):
    assert (run("Q8_0", *calib, output="alone.gguf").code, len(passes)) == (0, 1)
    assert (run("Q4_0,Q8_0", *calib).code, len(passes)) == (0, 2)
    assert (tmp_path / "alone.gguf").read_bytes() == (tmp_path / "out" / "M-Q8_0.gguf").read_bytes()
    assert (run("Q8_0,Q5_0", *calib, output="later").code, len(passes)) == (0, 2)


@pytest.mark.parametrize(("family", "schemes"), [("llama", "w3a16,w4a16,w8a8"), ("mixtral", "w3a16,w4a16")])
def test_the_original_runs_once_if_the_disk_has_room_and_changes_no_byte(
    ptq, tiny, calib, tmp_path, monkeypatch, calls_of, cache, family, schemes
):
    source, blocks = tiny(family), calls_of(sequential, "record_original")
    assert ptq("quantize", source, "--scheme", schemes, *calib, "-o", "once").code == 0
    once = len(blocks)
    monkeypatch.setattr("ptq_cli.pipeline.sharing.originals_disk_bytes", lambda *_: 1 << 62)
    assert ptq("quantize", source, "--scheme", schemes, *calib, "-o", "each").code == 0
    assert len(blocks) - once == len(schemes.split(",")) * once > 0
    files = [sorted((tmp_path / name).glob("*/model.safetensors")) for name in ("once", "each")]
    assert files[0] and all(ours.read_bytes() == theirs.read_bytes() for ours, theirs in zip(*files, strict=True))


def test_a_resumed_size_takes_the_originals_of_one_that_is_new(
    ptq, tiny, calib, tmp_path, monkeypatch, calls_of, cache
):
    command, add = ("quantize", tiny(), *calib, "--scheme"), Journal.add

    def dying(journal, entry):
        add(journal, entry)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", dying)
        assert ptq(*command, "w4a16,w3a16", "-o", "out").code == 130
    blocks = calls_of(sequential, "record_original")
    assert "Resuming" in ptq(*command, "w3a16,w4a16", "-o", "out").err
    together = len(blocks)
    assert ptq(*command, "w4a16", "-o", "alone").code == 0 and len(blocks) == 2 * together
    (resumed,) = (tmp_path / "out").glob("*w4a16/model.safetensors")
    assert resumed.read_bytes() == (tmp_path / "alone" / "model.safetensors").read_bytes()


def test_a_few_layers_of_fewer_bits_keep_feedback_on(ptq, talker, calib):
    source = talker(hidden_size=288, intermediate_size=256, num_hidden_layers=1)  # Q6_K fits down_proj alone
    plan = ptq("quantize", source, "--scheme", "Q6_K", *calib, "--dry-run", "--json", "-o", "m.gguf").json
    assert plan["summary"]["bits_per_weight"] > 8 and plan["recipe"]["method"] == "realign"


def test_a_killed_ladder_resumes(run, calib, passes, tmp_path, monkeypatch):
    add, entries = Journal.add, []

    def dying(journal, entry):
        add(journal, entry)
        entries.append(journal)
        if len(set(map(id, entries))) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", dying)
        assert run("Q4_0,Q5_0", *calib).code == 130
    assert names_in(tmp_path / "out") == ["M-Q4_0.gguf", "ptq_ladder.json"]
    again = run("Q4_0,Q5_0", *calib)
    assert "Size 1 of 1: M-Q5_0.gguf" in again.err and "Resuming" in again.err and len(passes) == 1


def test_a_size_that_fails_its_gate_is_left_out(run, tmp_path):
    done = run("Q2_K,Q6_K,Q8_0", "--min-sqnr", 25, "--card", "--junit", "report.xml")
    assert done.code == 1 and "Q2_K min_sqnr failed" in done.err and "Q2_K" in (tmp_path / "report.xml").read_text()
    assert names_in(out := tmp_path / "out") == ["M-Q6_K.gguf", "M-Q8_0.gguf", "README.md", "ptq_ladder.json"]
    assert "Q2" not in (out / "README.md").read_text()
    assert run("Q2_K,Q6_K", "--min-sqnr", 5).code == 2
    assert run("Q2_K,Q3_K_M", "--min-sqnr", 5).code == 0 and "M-Q2_K.gguf" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("schemes", "flags", "message"),
    [
        ("Q4_K_M,Q5_K_X", [], "no scheme 'Q5_K_X'"),
        ("Q4_K_M,", [], "no scheme ''"),
        ("Q4_K_M,IQ2_M", [], "IQ2_M loses too much"),
        ("Q4_K_M,fp8", [], "need data"),
        ("Q4_K_M,w4a16", ["--target", "vllm"], "does not load GGUF"),
        ("Q4_K_M,Q6_K", ["--fit", "1GB"], "A budget chooses"),
    ],
)
def test_a_bad_list_is_refused_before_any_work(run, tmp_path, schemes, flags, message):
    done = run(schemes, *flags)
    assert done.code == 2 and message in " ".join(done.err.split()) and "Size 1" not in done.err
    assert not (tmp_path / "out").exists()


def test_nothing_of_the_users_is_replaced(ptq, run, talker, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    assert run("Q4_0,Q8_0", "--force").code == 2
    (out / "notes.txt").rename(tmp_path / "notes.txt")
    assert run("Q4_0,Q8_0", "--card").code == 0
    for name in ("M-Q5_0.gguf", "README.md"):
        (out / name).write_text("mine")
        assert (run("Q5_0,Q8_0").code, (out / name).read_text()) == (2, "mine")
        (out / name).unlink()
    (tmp_path / "notes.txt").rename(out / "notes.txt")
    other = "quantize", talker(**SMALL, dtype=torch.float16), "--name", "N", "--scheme", "Q5_0,Q6_K", "-o", "out"
    assert "another model" in ptq(*other).err and ptq(*other, "--force").code == 0
    assert names_in(out) == ["N-Q5_0.gguf", "N-Q6_K.gguf", "README.md", "notes.txt", "ptq_ladder.json"]


def test_folder_schemes(run, tmp_path):
    assert run("w4a16,fp8-dynamic", "--card").code == 0
    assert names_in(out := tmp_path / "out") == ["M-fp8-dynamic", "M-w4a16", "README.md", "ptq_ladder.json"]
    assert all(ptq_cli.verify(each, against=run.source)["passed"] for each in out.glob("M-*"))


def test_the_usual_ladder_follows_the_models_size(run, tmp_path):
    planned = run("ladder", "--dry-run", "--json").json["sizes"]
    assert list(planned) == ["q3-k-m", "iq4-xs", "q4-k-m", "q5-k-m", "q6-k", "q8-0", "bf16"]
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob(".ptq*"))
    assert len(usual_ladder(70e9, False)) >= 15 and "iq2-xxs" not in usual_ladder(8e9, False)


def test_a_size_that_a_smaller_one_beats_is_not_offered():
    def size(name, nbytes, kl):
        quality = QualityRecord(verdict="slight loss", basis="given data", weight_sqnr_db=20, kl=kl, top1_agreement=0.9)
        return Size(name=name, entries=[], bytes=nbytes, recipe_sha256="", quality=quality)

    sizes = [size("M-<a>", 10**9, 0.04), size("M-b", 2 * 10**9, 0.05), size("M-c", 3 * 10**9, 0.02)]
    table, *_, picks = report.sections(sizes, 0)
    assert "is smaller and loses less" in table.splitlines()[3] and "M-b" not in picks and "M-c" in picks
    assert {"<a>", "c"} == set(ElementTree.fromstring(report.plot(sizes, "M")).itertext()) & {"<a>", "b", "c"}


@needs_llama_cpp
@pytest.mark.parametrize("name", ["BF16", "F16"])
def test_a_file_of_floats(run, tmp_path, texts, name):
    planned = run(name, "--dry-run", "--json", output="f.gguf").json["summary"]["bytes"]
    assert run(name, output="f.gguf").code == 0 and (file := tmp_path / "f.gguf").stat().st_size == planned
    assert {kind for kind, _ in tensors_in(file).values()} == {name, "F32"}
    assert (
        distance(file, load_in_transformers(run.source, dtype=torch.float32), texts["prose"], first_token=1)[0] < 2e-4
    )


def test_f16_refuses_weights_beyond_its_range(ptq, talker):
    source = talker(edit=lambda model: model.lm_head.weight[0].fill_(1e5))
    done = ptq("quantize", source, "--scheme", "F16")
    assert done.code == 2 and "beyond the range of F16" in done.err


def test_a_wide_name_keeps_its_embeddings_and_head_in_q8_0_under_a_budget(run, calib, tmp_path):
    assert run("Q4_K_L", *calib, output="l.gguf").code == 0
    found = tensors_in(file := tmp_path / "l.gguf")
    assert found["token_embd.weight"][0] == found["output.weight"][0] == "Q8_0"
    assert fields_in(file)["general.file_type"] == 15 and np.isfinite(found["output.weight"][1]).all()


@pytest.mark.parametrize(
    ("scheme", "flags", "method"),
    [("Q8_0", (), "mse"), ("Q8_0", ("--method", "realign"), "realign"), ("Q6_K", (), "realign")],
)
def test_a_file_of_8_bits_skips_feedback_unless_it_is_asked_for(run, calib, tmp_path, scheme, flags, method):
    notes = run(f"{scheme},BF16", *calib, *flags, "--json").json["notes"]
    manifest = read_json(tmp_path / "out" / f"M-{scheme}.gguf.ptq_manifest.json")
    assert manifest["recipe"]["method"] == method and manifest["quality"]["basis"] == "held-back samples"
    assert any("skipped" in each for each in notes) == (method == "mse")
