"""What the pipeline asks of a team, as a team of one answers it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ptq_cli.errors import InputError, listing
from ptq_cli.progress import Progress

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")
Key = TypeVar("Key")


@dataclass
class Team:
    """Every member has to make the same calls of `gather` and `add_up`, and of what uses them, in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def gather(self, value: Item) -> list[Item]:
        """Each member's value, by rank."""
        return [value]

    def add_up(self, tensor: "Tensor") -> None:
        """Replaces a contiguous tensor by the sum of every member's."""

    def check(self) -> None:
        """Raises if another member has failed."""

    def use_device(self, device: str) -> None:
        """Says where this member's tensors are."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def from_leader(self, value: Item) -> Item:
        first = self.gather([value] if self.is_leader else [])[0]
        return first[0]

    def first(self, value: Item | None) -> Item | None:
        """That of the first member that has one."""
        return next((each for each in self.gather(value) if each is not None), None)

    def united(self, own: Mapping[Key, Item]) -> dict[Key, Item]:
        return {key: value for each in self.gather(own) for key, value in each.items()}

    def numbers(self, own: Iterable[int]) -> list[int]:
        """Every member's, once each and in order."""
        return sorted(self.united(dict.fromkeys(own)))

    def span(self, count: int) -> slice:
        """This member's run of `count` things. The leader's is never empty."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def share(self, items: Sequence[Item], cost: Callable[[Item], float]) -> list[Item]:
        """This member's, in their order, when each of the dearest in turn goes to whoever has the least."""
        loads, own = [0.0] * self.size, []
        for index in sorted(range(len(items)), key=lambda index: -cost(items[index])):
            loads[rank := loads.index(min(loads))] += cost(items[index])
            own += [index] if rank == self.rank else []
        return [items[index] for index in sorted(own)]

    def require_same(self, describe: Callable[[], Mapping[str, object]]) -> None:
        """`describe` gives each input by what a person would call it."""
        first, *others = self.gather(describe()) if self.size > 1 else [{}]
        for rank, other in enumerate(others, start=1):
            if differing := [name for name in first if first[name] != other.get(name)]:
                raise InputError(
                    f"Workers 0 and {rank} differ in {listing(differing, 6)}. Give all the same command and files."
                )


SOLO = Team()


class Checked(Progress):
    """Each step of the work is a chance to notice that another member has failed."""

    def __init__(self, progress: Progress, team: Team) -> None:
        self._progress, self._team = progress, team

    def start(self, label: str, total: int) -> None:
        self._team.check()
        self._progress.start(label, total)

    def advance(self, steps: int) -> None:
        self._team.check()
        self._progress.advance(steps)

    def warn(self, message: str) -> None:
        self._progress.warn(message)
