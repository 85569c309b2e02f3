"""Rotations that are folded into the weights (QuaRot: Ashkboos et al., 2024), from the plan's description of them."""

import numpy as np

from ptq_cli.base.dtypes import widen
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.edited import Edit, EditedCheckpoint, Fill, Rescale, Rotate
from ptq_cli.checkpoint.header import read_finite
from ptq_cli.plan.plan import Rotation

_LARGEST_FACTOR = 64


def rotated(source: Checkpoint, rotations: list[Rotation]) -> EditedCheckpoint:
    """The source with the rotations folded into its weights."""
    edits: list[tuple[str, Edit]] = []
    for rotation in rotations:
        # A norm's weight would not commute with the rotation, so its readers take it over.
        for norm, readers in rotation.norms.items():
            gains = widen(read_finite(source.tensors[norm])) + np.float32(rotation.norm_offset)
            edits += [(norm, Fill(1 - rotation.norm_offset)), *((reader, Rescale(1, gains)) for reader in readers)]
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), rotation.size)
        factors = orthogonal_factors(rotation.size)
        edits += [(name, Rotate(axis, signs, factors, start)) for name, axis, start in rotation.places]
    return EditedCheckpoint(source.tensors).with_edits(edits)


def orthogonal_factors(size: int) -> tuple[np.ndarray, ...]:
    """Kronecker factors of a `size` rotation: Hadamard for its powers of two, and Hartley for the odd rest."""
    power = size & -size
    angles = 2 * np.pi * np.outer(*[np.arange(odd := size // power)] * 2) / odd
    factors = [np.cos(angles) + np.sin(angles)] if odd > 1 else []
    while power > 1:
        matrix = np.ones((1, 1))
        while len(matrix) < min(power, _LARGEST_FACTOR):
            matrix = np.block([[matrix, matrix], [matrix, -matrix]])
        factors.append(matrix)
        power //= len(matrix)
    return tuple((factor / np.sqrt(len(factor))).astype(np.float32) for factor in factors)
