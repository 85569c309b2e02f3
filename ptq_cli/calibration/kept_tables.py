"""The rounded embeddings and head of a ladder's earlier sizes, most of which give them the same type."""

import pickle
from collections.abc import Callable

import numpy as np

from ptq_cli.base.arrays import to_torch
from ptq_cli.models.spill import Scratch, Stored
from ptq_cli.plan.plan import Layer
from ptq_cli.release.results import QuantizedLayer, SolvedBlock


class KeptTables:
    """For one teacher pass. They are rounded before any block, so the other layers' types do not matter to them."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._kept: list[tuple[object, Stored]] = []

    def rounded(self, layer: Layer, solve: Callable[[], SolvedBlock]) -> SolvedBlock:
        """What `solve` gives for the `layer`. It is called only for settings that are new."""
        key = layer.name, layer.settings, layer.scale_dtype, layer.packed
        if stored := next((stored for known, stored in self._kept if known == key), None):
            own = [QuantizedLayer(**fields | {"layer": layer}) for fields in pickle.loads(stored.load().numpy().data)]
            return SolvedBlock(layer.name, [layer.name], own, [])
        block = solve()
        # A layer refers to its plan's open files.
        pickled = pickle.dumps([vars(each) | {"layer": None} for each in block.own_layers])
        self._kept.append((key, self._scratch.store(to_torch(np.frombuffer(pickled, np.uint8)))))
        return block
