"""What each expert of a layer is fitted on, and to. docs/experts.md has the mathematics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ptq_cli.calibration.stage import Stage
from ptq_cli.calibration.statistics.gradients import token_weights
from ptq_cli.calibration.statistics.inputs import input_stats, observers_of
from ptq_cli.calibration.statistics.recorder import ObserverSet, merged
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.models.experts import SeparateExperts
from ptq_cli.release.results import InputStats
from ptq_cli.release.simulate import quantize_input

# An expert with fewer tokens for each of the layer's channels borrows others, which count for less than its own.
_TOKENS_PER_CHANNEL, _BORROWED_WEIGHT = 2, 0.25


@dataclass(frozen=True)
class Routed:
    """A batch that waits before a layer's experts. All tensors have a row for each token."""

    batch: Batch
    inputs: Tensor
    chosen: Tensor
    weights: Tensor
    costs: Tensor | None
    """The squared gradient of the end loss at the layer's output."""
    original_inputs: Tensor | None
    """Past the activations' budget, these and the outputs stay on disk."""
    original_outputs: Tensor | None
    """With what the residual stream misses of the original's, where the experts join one."""


@dataclass(frozen=True)
class Share:
    """One expert's tokens in one batch."""

    batch: Batch
    inputs: Tensor
    factors: Tensor
    """By which each token's errors count."""
    borrowed: int
    original_inputs: Tensor | None
    wanted: Tensor | None
    """The outputs of its last projection with which the layer would give the original's."""
    is_last: bool = False

    def activated(self, experts: SeparateExperts, number: int) -> "Share":
        """The same tokens before the expert's last projection, as its first ones now give them."""
        return replace(self, inputs=experts.activations(number, self.inputs), original_inputs=None, is_last=True)


class Mixture:
    """The batches before a layer's experts. Make it while all experts are still in float, on every worker."""

    def __init__(self, experts: SeparateExperts, batches: list[Routed], world: ProcessGroup) -> None:
        self._experts, batches = experts, [_aligned(each) for each in batches]
        self._misses = [self._miss(each) for each in batches]
        self._batches = [replace(each, original_outputs=None) for each in batches]
        # The last count is of all tokens.
        counts = torch.zeros(experts.count + 1, dtype=torch.int64)
        for each in batches:
            counts[:-1] += each.chosen.flatten().cpu().bincount(minlength=experts.count)[: experts.count]
            counts[-1] += len(each.inputs)
        *self._counts, self._total = sum(world.all_gather(counts), torch.tensor(0)).tolist()

    def shares(self, number: int) -> Iterator[Share]:
        """An expert's tokens, batch by batch. Ask before any of its projections is rounded."""
        experts, own = self._experts, self._counts[number]
        lacking = _TOKENS_PER_CHANNEL * experts.projection(number, 0).get_parameter("weight").shape[1] - own
        stride = max((self._total - own) // lacking, 1) if lacking > 0 else None
        for routed, miss in zip(self._batches, self._misses, strict=True):
            is_chosen = routed.chosen == number
            is_taken = (is_own := is_chosen.any(dim=1)).clone()
            if stride:
                is_taken[(~is_own).nonzero()[(routed.batch.number + number) % stride :: stride]] = True
            if not len(tokens := is_taken.nonzero()[:, 0]):
                continue
            is_own = is_own[tokens, None]
            usual = routed.weights[tokens].mean(dim=1, keepdim=True)
            weights = torch.where(is_own, (routed.weights * is_chosen)[tokens].sum(dim=1, keepdim=True), usual)
            inputs, gains = experts.weighed(routed.inputs[tokens], weights)
            factors = gains.float().abs() * torch.where(is_own, 1, _BORROWED_WEIGHT**0.5)
            factors = factors if routed.costs is None else factors * token_weights(routed.costs)[tokens].sqrt()
            originals = wanted = None
            if (stored := routed.original_inputs) is not None:
                originals, _ = experts.weighed(stored[tokens.to(stored.device)].to(inputs.device), weights)
                wanted = self._projected(number, originals).float()
                wanted = wanted if miss is None else wanted + miss[tokens] * is_own
            yield Share(routed.batch, inputs, factors, int((~is_own).sum()), originals, wanted)

    def _projected(self, number: int, inputs: Tensor) -> Tensor:
        projected: Tensor = self._experts.projection(number, -1)(self._experts.activations(number, inputs))
        return projected

    def _miss(self, routed: Routed) -> Tensor | None:
        """What each chosen expert has to add to its output, to make up for the routing and the residual stream."""
        if routed.original_inputs is None or routed.original_outputs is None or not self._experts.is_linear:
            return None
        rerouted = self._experts.forward(routed.original_inputs.to(routed.inputs.device), routed.chosen, routed.weights)
        gains = self._experts.weighed(routed.weights, routed.weights)[1].float() * (routed.chosen < self._experts.count)
        miss = (routed.original_outputs.to(rerouted.device).float() - rerouted) / gains.sum(dim=1, keepdim=True)
        return miss.nan_to_num_(0, 0, 0).to(rerouted.dtype)


def observe_expert(
    stage: Stage, shares: list[Share], held_back_share: Callable[[Batch], float], world: ProcessGroup
) -> dict[str, InputStats]:
    """Adds an expert's tokens to its `stage`, and returns its layers' statistics; none if all inputs are zero."""
    first = stage.layers[0]
    observed = ObserverSet(first.name, observers={key: make() for key, make in observers_of(first).items()})
    for share in shares:
        observed.update(share.inputs, 1)
    if not (observed := merged(world.all_gather(observed))).is_live:
        return {}
    borrowed = sum(world.all_gather(sum(share.borrowed for share in shares)))
    stats = {layer.name: input_stats(layer, observed, borrowed) for layer in stage.layers}
    scheme, static = first.scheme.activations, stats[first.name].static_scale
    for share in shares:
        inputs = share.inputs if scheme is None else quantize_input(scheme, static, -1, share.inputs)
        wanted = share.wanted if share.is_last else None
        stage.add_routed(inputs, share.factors, share.original_inputs, wanted, held_back_share(share.batch))
    return stats


def _aligned(routed: Routed) -> Routed:
    """`routed` without what does not have its tokens, as where a model drops some."""
    others = {name: getattr(routed, name) for name in ("costs", "original_inputs", "original_outputs")}
    lacking = [name for name, tensor in others.items() if tensor is not None and len(tensor) != len(routed.inputs)]
    return replace(routed, **dict.fromkeys(lacking))  # type: ignore[arg-type]
