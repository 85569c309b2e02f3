"""Python in another process: a fresh interpreter, or a fork of one that has imported torch and transformers."""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED = [
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "ptq_cli.calibration.run",
    "ptq_cli.cli",
    "ptq_cli.distributed.torch_group",
    "ptq_cli.pipeline.quantize",
]


class Fresh:
    """`python ARGUMENTS` in a session of its own, with `variables` added to the environment."""

    def __init__(self, *arguments, **variables):
        self.folder = tempfile.TemporaryDirectory()
        self.outputs = [Path(self.folder.name, name) for name in ("out", "err")]
        self.process = self.start([str(each) for each in arguments], os.environ | variables)

    def start(self, arguments, environment):
        with self.outputs[0].open("w") as out, self.outputs[1].open("w") as err:
            command = [sys.executable, *arguments]
            return subprocess.Popen(command, env=environment, stdout=out, stderr=err, start_new_session=True)

    def wait(self, timeout):
        return self.process.wait(timeout)

    def finish(self, timeout=150):
        """Waits for the exit code, stdout and stderr."""
        with self.folder:
            try:
                return self.wait(timeout), *(path.read_text() for path in self.outputs)
            except subprocess.TimeoutExpired:
                os.killpg(self.process.pid, signal.SIGKILL)
                raise


class Forked(Fresh):
    """The same, seconds sooner. It shows nothing of what a command imports, nor of how the interpreter exits.

    Mark its tests with the xdist_group "forks", or each of xdist's workers will start a server.
    """

    def start(self, arguments, environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        process = context.Process(target=run_as_python, args=(arguments, environment, self.outputs))
        process.start()
        return process

    def wait(self, timeout):
        self.process.join(timeout)
        if self.process.exitcode is None:
            raise subprocess.TimeoutExpired(self.process.name, timeout)
        return self.process.exitcode


def run_as_python(arguments, environment, outputs):
    gc.freeze()
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")
