"""Taking a batch through a block, with a stop before each layer that is still to be quantized."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ptq_cli.replay.replay import Call, Pass, Replay


@dataclass(frozen=True)
class Stop(Call):
    """A pass that waits before a layer."""

    layer: str
    residual: Tensor | None

    @property
    def inputs(self) -> Any:
        return self.args[0]


class Walk:
    """One batch's way through a block: by its real pass or a side pass, which waits on disk unless `is_kept`."""

    def __init__(self, replay: Replay, real: Pass, is_due: Callable[[str], bool], *, is_real: bool, is_kept: bool):
        self.batch = real.batch
        self._replay, self._real, self._is_due, self._is_kept = replay, real, is_due, is_kept
        self._pass = real if is_real else None
        self._has_ended = False

    def stop(self) -> Stop | None:
        """Runs on to the next layer that is due. None at the end of the block."""
        while not self._has_ended:
            self._pass = self._pass or self._real.aside()
            if isinstance(call := self._pass.call, Stop) and self._is_due(call.layer):
                self._pass.spill.bring_back()
                return call
            del call
            self._replay.step(self._pass)
            self._has_ended = not isinstance(self._pass.call, Stop)
        return None

    def rest(self) -> None:
        """Frees what it can between two stages."""
        if self._has_ended:
            self.close()
        elif self._pass and not self._is_kept:
            self._pass.put_away()

    def close(self) -> None:
        if self._pass and self._pass is not self._real:
            self._pass.abandon()
            self._pass = None
            self._replay.settle(self._real)
