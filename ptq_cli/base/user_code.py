"""Running the Python files that a user names on the command line."""

import contextlib
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from ptq_cli.base.errors import InputError, PtqError, is_device_failure


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Raises a failure of the user's code, called `what`, as InputError: it is bad input, not a bug of ours."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, PtqError) or is_device_failure(error):
            raise
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        raise InputError(f"{what} failed: {cause}. --debug shows where.") from error


def run_file(path: Path) -> ModuleType:
    name = f"ptq_user_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As for any script, the file may import its neighbours.
    sys.path.append(str(path.resolve().parent))
    with blaming(str(path)):
        spec.loader.exec_module(module)
    return module
