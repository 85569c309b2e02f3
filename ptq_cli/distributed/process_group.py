"""The collective operations of a process group. This class is the group of one worker."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.progress import Progress

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")
Key = TypeVar("Key")


@dataclass
class ProcessGroup:
    """Every worker must call `all_gather` and `all_reduce`, and the methods built on them, in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def all_gather(self, value: Item) -> list[Item]:
        """Each worker's value, by rank."""
        return [value]

    def all_reduce(self, tensor: "Tensor") -> None:
        """Replaces a contiguous tensor by the sum of every worker's."""

    def check(self) -> None:
        """Raises if another worker has failed."""

    def use_device(self, device: str) -> None:
        """Says where this worker's tensors are."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: Item) -> Item:
        """The leader's `value`."""
        return self.all_gather([value] if self.is_leader else [])[0][0]

    def first_given(self, value: Item | None) -> Item | None:
        """The `value` of the lowest rank that has one, or None."""
        return next((each for each in self.all_gather(value) if each is not None), None)

    def merge_dicts(self, own: Mapping[Key, Item]) -> dict[Key, Item]:
        return {key: value for each in self.all_gather(own) for key, value in each.items()}

    def sorted_union(self, own: Iterable[int]) -> list[int]:
        """The numbers of all workers, once each and in order."""
        return sorted(self.merge_dicts(dict.fromkeys(own)))

    def shard(self, count: int) -> slice:
        """This worker's contiguous slice of `count` items. The leader's is never empty."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def partition(self, items: Sequence[Item], cost: Callable[[Item], float]) -> list[Item]:
        """This worker's share of `items`, in their order. The costliest go first, each to the least loaded worker."""
        loads, own = [0.0] * self.size, []
        for index in sorted(range(len(items)), key=lambda index: -cost(items[index])):
            loads[rank := loads.index(min(loads))] += cost(items[index])
            own += [index] if rank == self.rank else []
        return [items[index] for index in sorted(own)]

    def require_same(self, describe: Callable[[], Mapping[str, object]]) -> None:
        """Raises InputError if the workers' inputs differ. `describe` gives each under a name for the message."""
        first, *others = self.all_gather(describe()) if self.size > 1 else [{}]
        for rank, other in enumerate(others, start=1):
            if differing := [name for name in first if first[name] != other.get(name)]:
                raise InputError(
                    f"Workers 0 and {rank} differ in {listing(differing, 6)}. Give all the same command and files."
                )


SINGLE_PROCESS = ProcessGroup()


class CheckedProgress(Progress):
    """Forwards progress, and at each step raises if another worker has failed."""

    def __init__(self, progress: Progress, world: ProcessGroup) -> None:
        self._progress, self._world = progress, world

    def start(self, label: str, total: int) -> None:
        self._world.check()
        self._progress.start(label, total)

    def advance(self, steps: int) -> None:
        self._world.check()
        self._progress.advance(steps)

    def tell(self, message: str) -> None:
        self._progress.tell(message)

    def warn(self, message: str) -> None:
        self._progress.warn(message)
