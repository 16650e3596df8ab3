"""The resources that a job requests."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from sslkit.cluster.slurm import NodeType
from sslkit.errors import InputError
from sslkit.settings import parse_seconds

CPUS_PER_TASK = 12  # Slurm's own default is one, which leaves a GPU waiting for images


def parse_minutes(text: str) -> int:
    """A time limit as sbatch reads it (90, 30:00, 04:00:00, 2-12), or with units (4h)."""
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if clock:
        parts = [int(part) for part in clock[2].split(":")]
        units = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
        seconds = 86400 * int(clock[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    else:
        try:
            seconds = parse_seconds(text)
        except ValueError as error:
            raise InputError(f"Bad --time {text!r}: {error}.") from None
    if not seconds:
        raise InputError("--time must be above zero: the job plans its last save by it.")
    return math.ceil(seconds / 60)


@dataclass(frozen=True)
class Resources:
    minutes: int
    nodes: int
    gpus_per_node: int
    cpus_per_task: int

    @classmethod
    def fit_to_nodes(
        cls, minutes: int, nodes: int, gpus: int | None, cpus: int | None, node_types: Sequence[NodeType]
    ) -> Self:
        """Resolve `gpus` and `cpus`, where they are None, from the partition's `node_types`."""
        for name, value, minimum in (("nodes", nodes, 1), ("gpus-per-node", gpus, 0), ("cpus-per-task", cpus, 1)):
            if value is not None and value < minimum:
                raise InputError(f"--{name} must be at least {minimum}, not {value}.")
        if gpus is None:
            gpus = int(any(node.gpus for node in node_types))
        cpu_counts = [node.cpus // node.gpus if gpus else node.cpus for node in node_types if node.gpus >= gpus]
        return cls(minutes, nodes, gpus, cpus or max(1, min([CPUS_PER_TASK, *cpu_counts])))

    @property
    def tasks_per_node(self) -> int:
        return max(1, self.gpus_per_node)

    @property
    def seconds_to_save(self) -> int:
        return min(300, self.minutes * 60 // 4)

    def to_sbatch_options(self) -> dict[str, object]:
        return {
            "time": f"{self.minutes // 60:02d}:{self.minutes % 60:02d}:00",
            "nodes": self.nodes,
            "ntasks-per-node": self.tasks_per_node,
            "gres": f"gpu:{self.gpus_per_node}" if self.gpus_per_node else None,
            "cpus-per-task": self.cpus_per_task,
        }
