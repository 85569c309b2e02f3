"""The least disk and memory that a plan needs, and whether this machine has them."""

import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ptq_cli.plan.plan import Plan
from ptq_cli.sizes import format_size

_FLOAT32 = 4
_HESSIAN_COPIES = 6


@dataclass(frozen=True)
class Needs:
    disk_bytes: int
    memory_bytes: int

    @classmethod
    def of(cls, plan: Plan, other_files: int, device: str) -> "Needs":
        """Both are floors: a run that is refused could not have finished."""
        disk = other_files + sum(slot.nbytes for group in plan.slots(plan.anatomy.tied) for slot in group.values())
        memory = max(sum(layer.tensor.nbytes + layer.tensor.size for layer in unit) for unit in plan.units)
        if plan.recipe.has_data and device == "cpu":
            blocks: Counter[str] = Counter()
            for name, tensor in plan.source.tensors.items():
                if plan.anatomy.roles[name].kind not in ("head", "unused"):
                    blocks[match[0] if (match := re.match(r"(.*?\.)?\d+\.", name)) else ""] += tensor.nbytes
            held = blocks.pop("", 0) + max(blocks.values(), default=0)
            widths = [layer.shape[1] for layer in plan.layers if layer.treatment.rounding.kind != "nearest"]
            memory = max(memory, held + _HESSIAN_COPIES * _FLOAT32 * max(widths, default=0) ** 2)
        return cls(disk, memory)

    def shortfall(self, work: Path) -> str | None:
        """A sentence on what is lacking. What an unfinished run has already put in `work` counts as free."""
        nearest = next(path for path in (work, *work.parents) if path.exists())
        used = sum(_allocated(path) for path in work.rglob("*")) if nearest == work else 0
        disk = shutil.disk_usage(nearest)
        if disk.total and disk.free + used < self.disk_bytes:  # some mounts report no size at all
            return (
                f"The result needs {format_size(self.disk_bytes)} of disk, and {nearest} has "
                f"{format_size(disk.free + used)} free. Free some space, or choose another folder."
            )
        if (free := free_memory()) < self.memory_bytes:
            return (
                f"This needs at least {format_size(self.memory_bytes)} of memory, and {format_size(free)} is free. "
                "Use a larger machine, or a method that needs no data."
            )
        return None


def _allocated(path: Path) -> int:
    status = path.stat()
    return min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))


def free_memory() -> int:
    """Within a container's limit. Where the system does not say, there is no bound."""
    bounds = [1 << 62]
    for file, start, unit in (("/proc/meminfo", "MemAvailable:", 1024), ("/sys/fs/cgroup/memory.max", "", 1)):
        lines = Path(file).read_text().splitlines() if Path(file).is_file() else []
        bounds += [
            int(word) * unit for line in lines if line.startswith(start) for word in line.split() if word.isdigit()
        ]
    return min(bounds)
