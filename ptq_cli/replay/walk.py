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
    """One batch's way through a block. Between two stages it waits on disk, unless `is_kept`."""

    def __init__(self, replay: Replay, paused: Pass, is_due: Callable[[str], bool], *, is_kept: bool) -> None:
        self.batch = paused.batch
        self._replay, self._pass, self._is_due, self._is_kept = replay, paused, is_due, is_kept
        self._has_ended = False

    def stop(self) -> Stop | None:
        """Runs on to the next layer that is due. None at the end of the block."""
        while not self._has_ended:
            if isinstance(call := self._pass.call, Stop) and self._is_due(call.layer):
                self._pass.spill.bring_back()
                return call
            del call
            self._replay.step(self._pass)
            self._has_ended = not isinstance(self._pass.call, Stop)
        return None

    def rest(self) -> None:
        """Frees what it can between two stages."""
        if not (self._has_ended or self._is_kept):
            self._pass.put_away()
