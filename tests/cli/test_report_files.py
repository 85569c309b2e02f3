"""Report files and stdout, when the run or the write fails."""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import randn

REPORTS = ("--junit", "g.xml", "--markdown=g.md")


@pytest.fixture
def release(ptq, quantized):
    """With the green reports of an earlier run in the current folder."""
    folder = quantized({"proj.weight": randn(8, 32)})
    assert ptq("verify", folder, *REPORTS).code == 0
    return folder


def reported_error():
    suite = ElementTree.parse("g.xml").find("testsuite")
    assert (suite.get("errors"), "FAILED" in Path("g.md").read_text()) == ("1", True)
    return suite.find("*/error").get("message")


def in_a_process(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    # -B, since under no_room Python would leave its bytecode files cut short.
    return subprocess.run([sys.executable, "-B", "-m", "ptq_cli", *arguments], **options)


def no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))


@pytest.mark.parametrize(
    "arguments",
    [
        ("quantize", "m", "--config", "nope.yaml"),
        ("quantize", "m", "--config"),  # as an unset variable leaves it
        ("quantize", "m", "--dry-run", "--no-such-flag"),
        ("verify",),
        ("verify", "absent"),
        ("diff", "a", "b", "--top", "0"),
    ],
    ids=" ".join,
)
def test_an_error_replaces_a_green_report(ptq, release, arguments):
    result = ptq(*arguments, *REPORTS, "--json")
    assert (result.code, reported_error()) == (2, result.json["error"]["message"])


@pytest.mark.parametrize(
    ("ending", "words"), [(KeyboardInterrupt, "Interrupted"), (ZeroDivisionError, "a bug"), (SystemExit, "killed")]
)
def test_so_does_any_other_ending(ptq, monkeypatch, release, ending, words):
    def end(*_, **__):
        raise ending

    monkeypatch.setattr("ptq_cli.verify", end)
    with contextlib.suppress(SystemExit):  # which no handler sees, like a kill
        ptq("verify", release, *REPORTS)
    assert words in reported_error()


def test_what_an_error_leaves_alone(ptq, monkeypatch, release):
    green, manifest = Path("g.xml").read_text(), (release / "ptq_manifest.json").read_text()
    assert ptq("verify", "--help", *REPORTS).code == 0
    assert ptq("verify", "--junit", release / "ptq_manifest.json").code == 2
    assert ptq("quantize", "absent.safetensors", "-o", "out", "--junit", "out/g.xml").code == 2
    monkeypatch.setenv("PTQ_WORKER_RANK", "1")
    assert ptq("quantize", *REPORTS).code == 2
    assert (Path("g.xml").read_text(), (release / "ptq_manifest.json").read_text()) == (green, manifest)
    assert not Path("out").exists()


def test_a_failed_write_keeps_an_old_page_but_no_old_verdict(release):
    Path("page.html").write_text("old")
    done = in_a_process("inspect", release, "--html", "page.html", preexec_fn=no_room)
    assert (done.returncode, "page.html" in done.stderr, Path("page.html").read_text()) == (3, True, "old")
    assert in_a_process("verify", release, *REPORTS, preexec_fn=no_room).returncode == 3
    assert [path.name for path in Path().iterdir() if path.is_file()] == ["page.html"]


def test_a_report_goes_through_a_link_or_to_a_stream(release):
    Path("link.xml").symlink_to("real.xml")
    done = in_a_process("verify", release, "--junit", "link.xml", "--markdown", "/dev/stdout")
    assert (done.stdout.count("### ptq verify"), Path("link.xml").is_symlink()) == (1, True)
    assert ElementTree.parse("real.xml").find("testsuite").get("errors") == "0"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments", ["methods --json", "methods", "methods mse", "methods no --json", "--version", "-h"]
)
def test_a_full_stdout_is_exit_3(arguments):
    with Path("/dev/full").open("w") as full:
        done = in_a_process(*arguments.split(), stdout=full)
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)
    assert done.stderr.endswith("error: Cannot write to stdout: No space left on device.\n")


def test_a_reader_that_left_fails_a_check_but_not_a_listing(release):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        assert in_a_process("inspect", release, stdout=pipe).returncode == 0
        assert in_a_process("verify", release, *REPORTS, stdout=pipe, stderr=pipe).returncode == 3
    assert "stdout" in reported_error()
    assert in_a_process("methods", "--json", preexec_fn=lambda: os.close(1)).returncode == 3
