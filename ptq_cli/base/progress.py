"""How the library tells its caller what it is doing. It never prints."""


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
