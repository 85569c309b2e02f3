"""How the library tells its caller what it is doing. It never prints."""

import contextlib
from collections.abc import Iterator

from ptq_cli.base.errors import PtqError, first_line, message_of


class Progress:
    """Ignores everything; the command line overrides these to draw on stderr."""

    def start(self, label: str, total: int) -> None:
        """A stage of `total` steps begins, which ends the one before."""

    def advance(self, steps: int) -> None:
        pass

    def tell(self, message: str) -> None:
        """Something that is worth knowing, and no fault."""

    def warn(self, message: str) -> None:
        pass


@contextlib.contextmanager
def optional_step(what: str, progress: Progress) -> Iterator[None]:
    """Turns any failure of the block into a warning, so that it cannot withhold the result."""
    try:
        yield
    except Exception as error:
        cause = message_of(error) if isinstance(error, PtqError) else first_line(error)
        progress.warn(f"{what} failed, and is left out: {cause}.")
