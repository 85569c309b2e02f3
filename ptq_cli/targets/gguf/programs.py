"""Running llama.cpp's programs.

A thread writes their log, and loses the last lines if the program exits first. So a run that lacks the line
that matters is repeated.
"""

import re
import subprocess
import time

from ptq_cli.base.errors import CheckError

_TRIES = 100
_SECONDS_TO_FIND_A_CAUSE = 20


def output_of(*command: object, ending: str = "") -> str:
    """All that the program prints, with its `ending` if it ever prints that. Raises CheckError if it fails."""
    began = time.monotonic()
    for _ in range(_TRIES):
        done = subprocess.run(
            list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        output = done.stdout + done.stderr
        causes = [line.strip() for line in done.stderr.splitlines() if re.search("(?i)error|assert", line)]
        is_late = time.monotonic() - began > _SECONDS_TO_FIND_A_CAUSE
        if (causes or is_late) if done.returncode else ending in output:
            break
    if done.returncode:
        raise CheckError(f"llama.cpp fails on the file ({causes[0] if causes else f'exit {done.returncode}'}).")
    return output
