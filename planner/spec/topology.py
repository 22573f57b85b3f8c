"""The ranks that a plan is for."""

import math
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

from planner.spec.errors import PlannerError, require_count
from planner.spec.options import torchrec_options

_DEFAULT_MEMORY_BYTES = {"cpu": 128 * 2**30, "cuda": 32 * 2**30}
_USE_PROFILE = "give the planner a profile"
MAX_RANKS = 8_192
# The search keeps the load of every stage of every collection on every rank.
_MAX_COLLECTIONS_TIMES_RANKS = 2**19


@torchrec_options(
    "ssd_cap local_world_size pod_size",
    ssd_cap="on 'cpu' give disk_cap",
    pod_size="give local_world_size",
    **dict.fromkeys(["hbm_mem_bw", "ddr_mem_bw", "ssd_mem_bw", "hbm_to_ddr_mem_bw"], _USE_PROFILE),
    **dict.fromkeys(["intra_host_bw", "inter_host_bw"], _USE_PROFILE),
)
@dataclass(frozen=True, slots=True)
class Topology:
    """A job's ranks, their hosts and their memory.

    Attributes:
        compute_device: "cpu" or "cuda".
        hbm_cap: Bytes of device memory a rank, used on "cuda". Defaults to 32 GiB.
            Where the ranks differ, a list with an entry for each.
        ddr_cap: Likewise, host memory, used on "cpu". Defaults to 128 GiB. On "cuda", giving it
            lets tables that do not fit go behind a cache, over that much host memory.
        disk_cap: On "cpu", the same: the disk space a rank that cached tables may take.
        local_world_size: The ranks a host. Defaults to all of them.
    """

    world_size: int
    compute_device: str
    hbm_cap: int | Sequence[int] | None = None
    ddr_cap: int | Sequence[int] | None = None
    _: KW_ONLY
    local_world_size: int | None = None
    disk_cap: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        require_count("world_size", self.world_size)
        if self.compute_device not in _DEFAULT_MEMORY_BYTES:
            raise PlannerError(
                f"compute_device must be 'cpu' or 'cuda', got {self.compute_device!r}"
            )
        if self.compute_device == "cuda" and self.disk_cap is not None:
            raise PlannerError(
                "on 'cuda' caches are backed by host memory; give ddr_cap, not disk_cap"
            )
        for name in ("hbm_cap", "ddr_cap", "disk_cap"):
            if (cap := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked_cap(name, cap, self.world_size))
        if self.compute_device == "cpu" and self.hbm_cap and self.ddr_cap is None:
            warnings.warn(
                "hbm_cap has no effect on 'cpu'; give the memory as ddr_cap", stacklevel=3
            )
        require_count("local_world_size", self.host_size)
        if self.world_size % self.host_size:
            raise PlannerError(
                f"{self.world_size} ranks do not fill hosts of {self.host_size}; "
                f"the ranks a host must divide world_size"
            )

    @property
    def host_size(self) -> int:
        """The ranks a host."""
        return self.world_size if self.local_world_size is None else self.local_world_size

    @property
    def memory_bytes(self) -> tuple[int, ...]:
        """The memory of each rank's compute device."""
        cap = self.hbm_cap if self.compute_device == "cuda" else self.ddr_cap
        cap = _DEFAULT_MEMORY_BYTES[self.compute_device] if cap is None else cap
        return (cap,) * self.world_size if isinstance(cap, int) else tuple(cap)

    @property
    def slow_tier_name(self) -> str:
        """The field that gives the size of the storage behind caches."""
        return "ddr_cap" if self.compute_device == "cuda" else "disk_cap"

    @property
    def slow_tier_bytes(self) -> tuple[int, ...] | None:
        """Each rank's storage for the full tables behind its caches, if any was given."""
        cap = getattr(self, self.slow_tier_name)
        return (cap,) * self.world_size if isinstance(cap, int) else cap

    def with_memory(
        self, memory: int | Sequence[int], slow_tier: int | Sequence[int] | None = None
    ) -> "Topology":
        """Return the same ranks with this much device memory, and storage behind caches."""
        if self.compute_device == "cuda":
            return replace(self, hbm_cap=memory, ddr_cap=slow_tier)
        return replace(self, hbm_cap=None, ddr_cap=memory, disk_cap=slow_tier)

    def replica_group(self, replicas: int) -> "Topology":
        """Return one of `replicas` runs of ranks, with the least memory that any run has at each.

        Where groups begin within hosts, its hosts are the runs of ranks that no host's edge cuts.
        """
        require_count("replicas", replicas)
        size, rest = divmod(self.world_size, replicas)
        if rest:
            counts = [n for n in range(1, self.world_size + 1) if not self.world_size % n]
            raise PlannerError(
                f"{self.world_size} ranks do not form {replicas} equal replica groups; replicas "
                f"must be one of {counts}"
            )
        caps: dict[str, Any] = {
            name: tuple(min(cap[rank::size]) for rank in range(size))
            for name in ("hbm_cap", "ddr_cap", "disk_cap")
            if isinstance(cap := getattr(self, name), tuple)
        }
        local = self.local_world_size and math.gcd(size, self.local_world_size)
        return (
            replace(self, world_size=size, local_world_size=local, **caps) if replicas > 1 else self
        )

    def ranks_of(self, host: int) -> range:
        """Return the ranks of one host."""
        hosts = self.world_size // self.host_size
        if host not in range(hosts):
            raise PlannerError(
                f"there is no host {host}: {self.world_size} ranks at {self.host_size} a host "
                f"make hosts 0 to {hosts - 1}; check local_size"
            )
        return range(host * self.host_size, (host + 1) * self.host_size)


def _checked_cap(name: str, cap: Any, world_size: int) -> int | tuple[int, ...]:
    is_list = hasattr(cap, "__len__") and not isinstance(cap, str)
    if is_list and len(cap) != world_size:
        raise PlannerError(
            f"{len(cap)} memory sizes were given for {world_size} ranks; give one, or one a rank"
        )
    for size in cap if is_list else [cap]:
        if not isinstance(size, Real) or not 0 <= float(size) < 2**62:
            raise PlannerError(f"{name} must be a number of bytes, such as 80 * 2**30: {size!r}")
    return tuple(map(int, cap)) if is_list else int(cap)


def max_ranks(collections: int) -> int:
    """Return the largest world size that the planner takes for this many collections."""
    return min(MAX_RANKS, _MAX_COLLECTIONS_TIMES_RANKS // max(collections, 1))


def running_topology(
    compute_device: str, world_size: int | None = None, host_size: int | None = None
) -> Topology:
    """Return a topology whose missing sizes come from the process group, or from `torchrun`."""
    if world_size is None:
        dist = sys.modules.get("torch.distributed")
        if dist is not None and dist.is_available() and dist.is_initialized():
            world_size = dist.get_world_size()
        else:
            world_size = int(os.environ.get("WORLD_SIZE", 1))
    require_count("world_size", world_size)
    if host_size is None:
        launched = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        host_size = world_size if world_size % launched else launched
    return Topology(world_size, compute_device, local_world_size=host_size)
