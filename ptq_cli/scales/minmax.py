"""The strategy that clips nothing."""

from ptq_cli.scales.blocks import Blocks, Choice


def minmax(blocks: Blocks) -> Choice:
    """The range from the lowest value to the highest."""
    return blocks.low, blocks.high
