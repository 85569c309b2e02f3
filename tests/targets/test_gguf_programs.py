import pytest

from ptq_cli.base.errors import CheckError
from ptq_cli.targets.gguf import programs


@pytest.fixture
def program(tmp_path):
    """A command whose first two runs lose their last line, and a function that counts its runs."""
    (runs := tmp_path / "runs").touch()

    def command(line, code):
        script = f'printf x >> "$0"; if [ "$(wc -c < "$0")" -gt 2 ]; then echo "{line}" >&2; fi; exit {code}'
        return "sh", "-c", script, runs

    return command, lambda: len(runs.read_text())


def test_a_run_that_lost_its_figures_is_repeated(program):
    command, runs = program
    assert programs.output_of(*command("Same top p: 1", 0), ending="Same top p:") == "Same top p: 1\n"
    assert runs() == 3


def test_a_run_that_lost_its_error_is_repeated(program):
    command, runs = program
    with pytest.raises(CheckError, match=r"\(error: missing tensor\)"):
        programs.output_of(*command("error: missing tensor", 1))
    assert runs() == 3


def test_a_slow_failure_is_not_repeated(program, monkeypatch):
    command, runs = program
    monkeypatch.setattr(programs, "_SECONDS_TO_FIND_A_CAUSE", 0)
    with pytest.raises(CheckError, match=r"\(exit 7\)"):
        programs.output_of(*command("error", 7))
    assert runs() == 1
