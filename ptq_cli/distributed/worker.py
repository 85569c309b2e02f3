"""One process of a job, and what it may use."""

from dataclasses import dataclass, replace

from ptq_cli.base.devices import default_activation_bytes, default_threads
from ptq_cli.base.errors import InputError, MachineError
from ptq_cli.base.progress import Progress
from ptq_cli.distributed.process_group import CheckedProgress, ProcessGroup
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.choose import choose_backend


@dataclass(frozen=True)
class Worker:
    world: ProcessGroup
    count: int
    """The workers to plan for. A dry run does not start them, so `world` may be smaller."""
    local_count: int
    backend: Backend
    threads: int
    activation_bytes: int
    max_memory: int | None
    progress: Progress
    is_auto: bool = False
    """Whether ptq chose the device, and may choose again."""
    notes: tuple[str, ...] = ()
    """What it has fallen back to, and why."""

    @classmethod
    def of(
        cls,
        world: ProcessGroup,
        planned: int,
        device: str,
        threads: int | None,
        activation_bytes: int | None,
        max_memory: int | None,
        progress: Progress,
    ) -> "Worker":
        """Chooses this process's device, back end and threads. The `planned` workers would all be on this machine."""
        count, local_count = max(world.size, planned), max(world.local_size, planned)
        threads = max(1, default_threads() // local_count) if threads is None else threads
        if threads < 1:
            raise InputError("The number of threads and the shard size must be at least 1.")
        if world.local_size > 1 and device.startswith("cuda:"):
            raise InputError(f"Workers cannot share {device}. With --device cuda, each takes a GPU of its own.")
        fallbacks: list[str] = []
        backend = choose_backend(device, threads, fallbacks.append, world.local_rank)
        if device == "auto" and "cpu" in world.all_gather(backend.device) and backend.device != "cpu":
            backend = choose_backend("cpu", threads, fallbacks.append)
        world.use_device(backend.device)
        # Only the leader is heard, and any worker's GPU may be the one that falls back.
        for fallback in (notes := tuple(world.merge_dicts(dict.fromkeys(fallbacks)))):
            progress.warn(fallback)
        if activation_bytes is None:
            activation_bytes = default_activation_bytes(backend.device)
        progress = CheckedProgress(progress, world)
        limits = threads, activation_bytes, max_memory
        return cls(world, count, local_count, backend, *limits, progress, device == "auto", notes)

    def on_cpu(self, reason: str) -> "Worker":
        """This worker without its GPU, which cannot do the work. Raises MachineError if the user named the device."""
        if not self.is_auto:
            raise MachineError(f"The GPU cannot be used: {reason}. Use --device cpu.")
        self.progress.warn(note := f"Running on the CPU: {reason}.")
        backend = choose_backend("cpu", self.threads, self.progress.warn)
        budget = min(self.activation_bytes, default_activation_bytes("cpu"))
        return replace(self, backend=backend, activation_bytes=budget, notes=(*self.notes, note))
