"""A scale strategy of your own: ptq quantize MODEL --plugin examples/plugin.py --config examples/plugin.yaml"""

import torch

import ptq_cli


@ptq_cli.register_strategy("mean_of_largest")
def mean_of_largest(values: torch.Tensor, *, count: int = 2) -> torch.Tensor:
    """The mean of each block's largest few magnitudes."""
    return values.abs().topk(count, dim=1).values.mean(dim=1)
