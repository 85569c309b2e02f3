"""The command line. It parses, calls the library and renders."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, TextIO, cast

import typer

from ptq_cli.base.errors import CheckError, InputError, MachineError, PtqError
from ptq_cli.cli.commands import app
from ptq_cli.cli.report_files import ReportFiles
from ptq_cli.cli.terminal import CheckedStdout, StdoutError, print_json, silence, tell

_INTERRUPTED = 130


def main() -> NoReturn:
    # A job that CI cancels cleans up as it does for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # NumPy's BLAS starts a thread per core that ptq has no work for.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Calibration allocates large tensors again and again, and huge pages take far fewer faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if Path("/sys/kernel/mm/transparent_hugepage").exists() else "0")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    code = run(sys.argv[1:])
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # After a worker's death, an ordinary exit would wait for it.
        os._exit(code)
    gc.freeze()  # or the exit would collect them all
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Runs a command and returns its exit code."""
    command, reports = typer.main.get_command(app), ReportFiles(arguments)
    with contextlib.redirect_stdout(cast(TextIO, CheckedStdout(sys.stdout))):
        try:
            reports.mark_unfinished()
            with command.make_context("ptq", list(arguments) or ["--help"], obj=arguments) as context:
                command.invoke(context)
        except typer.Exit as stop:
            return stop.exit_code
        except (Exception, KeyboardInterrupt) as error:
            # A reader such as `head` may have enough of a listing, but a check that was cut short has not passed.
            is_unread = isinstance(error, StdoutError) and isinstance(error.__cause__, BrokenPipeError)
            if is_unread and set(arguments[:1]) <= {"inspect", "methods", "--help"}:
                return 0
            return _failed(error, arguments, reports)
    return 0


def _failed(error: BaseException, arguments: Sequence[str], reports: ReportFiles) -> int:
    """Puts the error in the reports, on stdout with --json, and on stderr. Returns the exit code."""
    kind, message, code = _explain(error)
    checks = error.document if isinstance(error, CheckError) else {}
    if not checks:  # or the command has saved them
        reports.record_error(kind, message)
    messages = [message]
    if "--json" in arguments and not isinstance(error, StdoutError):
        try:
            print_json({**checks, "error": {"kind": kind, "message": message}})
        except StdoutError as unwritten:
            messages, code = [message, str(unwritten)], unwritten.exit_code
    try:
        if "--debug" in arguments:
            traceback.print_exception(error)
        for each in messages:
            tell("error", each)
    except OSError:
        silence(sys.stderr)
    return code


def _explain(error: BaseException) -> tuple[str, str, int]:
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return "interrupted", "Interrupted.", _INTERRUPTED
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        error = InputError(f"{error.format_message()} See `{context.command_path if context else 'ptq'} --help`.")
    elif isinstance(error, MemoryError):
        error = MachineError("The machine ran out of memory.")
    elif isinstance(error, OSError) and error.strerror:
        error = MachineError(f"{error.filename or 'The system'}: {error.strerror}.")
    elif not isinstance(error, PtqError):
        error = PtqError(f"This is a bug in ptq: {type(error).__name__}: {error}. --debug shows the traceback.")
    return error.kind, str(error), error.exit_code
