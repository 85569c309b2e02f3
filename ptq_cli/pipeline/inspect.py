"""`ptq inspect`."""

import os

from ptq_cli.report.formats import Document
from ptq_cli.targets.registry import target_of


def inspect(path: str | os.PathLike[str], *, tensor: str | None = None, filter: str | None = None) -> Document:
    """The document that `ptq inspect --json` prints.

    `tensor` adds that tensor's channels. `filter` keeps the tensors that contain the text or match the pattern.
    """
    return target_of(path).inspector(path).document(tensor, filter)
