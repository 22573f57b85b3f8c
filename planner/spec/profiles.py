"""The cost model's constants for one kind of machine, and where each came from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, cast

from planner.spec.documents import (
    check_size,
    decode_document,
    encode_document,
    local_path,
    opens_older_pickles,
)
from planner.spec.errors import PlannerError, printable, suggest

FORMAT_VERSION = 2
_MAX_BYTES = 2**20
# Far above any real cost, and far below where the cost model's sums would overflow.
_MAX_SECONDS = 10**6
MEASURED, DERIVED, DATA_SHEET, ASSUMED = _SOURCES = "measured", "derived", "data sheet", "assumed"
_SINCE_VERSION_2 = ("network_s", "network_byte_s", "launch_s", "wait_s", "lookup_id_s")
_CALIBRATE = (
    "Run `torchrun ... -m sharding.calibration --out profile.json` as you launch training, and "
    "give the planner that file as profile=."
)


@opens_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """What each kind of work costs one rank. Every constant but `duplex` is in seconds.

    Attributes:
        sources: By constant, "measured", "derived" from another machine's measurements, "data
            sheet" or "assumed". Any left out is assumed.
        origin: What the profile was measured on, or derived from.
        call_s: Python's work for one call of a collection; `backward_s`, for its backward pass.
        table_s: What each table adds to either.
        gradient_s: Making and applying one table's sparse gradient, where it is not fused.
        job_s: Starting one job: one feature's work on one piece.
        route_bag_s: Routing one bag, besides its ids.
        route_id_s: Checking one id, and copying it into its request.
        split_id_s: What that costs besides, where the table is split by rows.
        repeat_id_s: Finding out whether one id is a repeat.
        pool_id_s: Handling one id in a kernel, besides its bytes.
        lookup_id_s: The same where it reads a table, and waits for memory. Defaults to `pool_id_s`.
        sort_id_s: Grouping one gradient with the others of its row.
        update_row_s: The optimizer's work on one row, besides its bytes.
        hot_byte_s: Reading a byte that is in the cache.
        buffer_byte_s: Reading or writing a byte of a buffer.
        cold_byte_s: Reading or writing a byte of a row picked at random from a table.
        exchange_s: The latency of one exchange within a host.
        peer_s: What each other rank adds to that latency.
        network_s: What crossing between hosts adds to it.
        port_byte_s: A byte that a rank sends or receives in its host: by shared memory or NVLink.
        network_byte_s: The same between hosts: through Gloo's sockets, or the GPU's own network
            adapter. Defaults to `port_byte_s`.
        duplex: How much sending slows receiving: 0 if not at all, 1 if they take turns.
        link_byte_s: A byte that leaves or enters a host, over the link that its ranks share.
        launch_s: Launching one of a step's GPU kernels, copies or collectives.
        wait_s: The host's wait for a GPU's result, and the GPU's for more work afterwards.
    """

    name: str
    compute_device: str
    sources: Mapping[str, str] = field(default_factory=dict, hash=False)
    call_s: float
    backward_s: float
    table_s: float
    gradient_s: float
    job_s: float
    route_bag_s: float
    route_id_s: float
    split_id_s: float
    repeat_id_s: float
    pool_id_s: float
    sort_id_s: float
    update_row_s: float
    hot_byte_s: float
    buffer_byte_s: float
    cold_byte_s: float
    exchange_s: float
    peer_s: float
    port_byte_s: float
    duplex: float
    link_byte_s: float
    network_s: float = 0.0
    network_byte_s: float = cast(float, None)
    launch_s: float = 0.0
    wait_s: float = 0.0
    lookup_id_s: float = cast(float, None)
    origin: str = ""

    def __post_init__(self) -> None:
        for name, default in (
            ("network_byte_s", self.port_byte_s),
            ("lookup_id_s", self.pool_id_s),
        ):
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        if self.compute_device not in ("cpu", "cuda"):
            raise self._error(f"compute_device must be 'cpu' or 'cuda': {self.compute_device!r}")
        for name in CONSTANTS:
            value, most = getattr(self, name), 1 if name == "duplex" else _MAX_SECONDS
            if not isinstance(value, Real) or value < 0 or not value <= most:
                raise self._error(f"{name} must be a finite number from 0 to {most}, got {value!r}")
        for name, source in self.sources.items():
            if name not in CONSTANTS:
                raise self._error(f"there is no constant {name!r}; {suggest(name, CONSTANTS)}")
            if source not in _SOURCES:
                raise self._error(f"the source of {name} must be one of {_SOURCES}, got {source!r}")
        object.__setattr__(self, "sources", dict.fromkeys(CONSTANTS, ASSUMED) | dict(self.sources))

    def __str__(self) -> str:
        lines = (f"{n:14} {getattr(self, n):9.3g}  {self.sources[n]}" for n in CONSTANTS)
        origin = f": {printable(self.origin)}" * bool(self.origin)
        return "\n".join([f"Profile {self.name!r}, for {self.compute_device}{origin}", *lines])

    def caveat(self, *, spans_hosts: bool) -> str:
        """Return what was not measured of a job's machines, and how to measure it, or nothing."""
        if self.name in _BUILT_IN or MEASURED not in self.sources.values():
            return f"Profile {self.name!r} was not measured on your machines. {_CALIBRATE}"
        if spans_hosts and self.sources["link_byte_s"] != MEASURED:
            return f"Profile {self.name!r} did not measure the network between hosts. {_CALIBRATE}"
        return ""

    def to_json(self) -> str:
        """Return the profile as versioned JSON."""
        constants = {n: {"value": getattr(self, n), "source": self.sources[n]} for n in CONSTANTS}
        own = {"name": self.name, "compute_device": self.compute_device, "origin": self.origin}
        return encode_document("profile", FORMAT_VERSION, own | {"constants": constants}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Profile":
        """Return the profile that `to_json` wrote."""

        def build(document: Any) -> "Profile":
            constants, is_first = document["constants"], document["version"] == 1
            names = [name for name in CONSTANTS if not (is_first and name in _SINCE_VERSION_2)]
            return cls(
                name=str(document["name"]),
                compute_device=document["compute_device"],
                sources={name: constant["source"] for name, constant in constants.items()},
                origin="" if is_first else str(document["origin"]),
                **{name: constants[name]["value"] for name in names},
            )

        check_size(text, "profile", _MAX_BYTES)
        return decode_document(text, "profile", FORMAT_VERSION, build)

    @classmethod
    def load(cls, source: "str | os.PathLike[str]") -> "Profile":
        """Return a built-in profile ("cpu", "a100" or "h100"), or the one saved in a file."""
        if isinstance(source, str) and source.lower() in _BUILT_IN:
            return _BUILT_IN[source.lower()]
        path = local_path(source, PlannerError)
        try:
            with path.open("rb") as file:
                return cls.from_json(file.read(_MAX_BYTES + 1))
        except OSError as error:
            raise PlannerError(
                f"cannot read profile {os.fspath(source)!r}: {error.strerror}; give a file that "
                f"calibration wrote, or one of {list(_BUILT_IN)}"
            ) from None
        except PlannerError as error:
            raise PlannerError(f"{os.fspath(source)}: {error}") from None

    def _error(self, problem: str) -> PlannerError:
        return PlannerError(f"profile {self.name!r}: {problem}")


CONSTANTS = tuple(each.name for each in fields(Profile) if each.type is float)


def default_profile(compute_device: str) -> Profile:
    """Return the built-in profile that stands for a kind of device."""
    return _BUILT_IN["a100" if compute_device == "cuda" else "cpu"]


def _gpu(
    name: str, *, slowdown: float, memory_gb_s: float, nvlink_gb_s: float, adapter_gb_s: float
) -> Profile:
    """Return the profile of a GPU in a host of eight, each with its own network adapter.

    The kernels' constants were fitted to the GPU's busy time in ten steps on one H200, which they
    give within 4%. Those of ids are scaled by `slowdown`, and those of bytes by the memory's rate.
    """
    by_id: dict[str, Any] = {
        "job_s": 2e-8,
        "route_bag_s": 3e-11,
        "route_id_s": 3.2e-11,
        "pool_id_s": 3.2e-11,
        "lookup_id_s": 3.2e-11,
        "sort_id_s": 1.2e-10,
        "update_row_s": 1e-10,
    }
    by_byte = {"hot_byte_s": 1.2e-13, "buffer_byte_s": 2.4e-13, "cold_byte_s": 3.5e-13}
    kernels = {constant: seconds * slowdown for constant, seconds in by_id.items()}
    kernels |= {constant: seconds * 4800 / memory_gb_s for constant, seconds in by_byte.items()}
    links = "port_byte_s", "network_byte_s", "link_byte_s"
    return Profile(
        name=name,
        compute_device="cuda",
        origin="kernels scaled from one H200, links at peak rates, latency and launches assumed",
        sources=dict.fromkeys(kernels, DERIVED) | dict.fromkeys(links, DATA_SHEET),
        # Python's work, with the launches, comes to 3.6 ms for a step that took 4.7 on that host.
        call_s=9e-4,
        backward_s=1.8e-3,
        table_s=9e-6,
        gradient_s=2.2e-4,
        **kernels,
        # Splitting by rows and finding repeats each sort the ids.
        split_id_s=kernels["sort_id_s"],
        repeat_id_s=kernels["sort_id_s"],
        launch_s=2e-5,
        wait_s=5e-5,
        exchange_s=2e-5,
        peer_s=1e-6,
        network_s=2e-5,
        port_byte_s=1 / (nvlink_gb_s * 1e9),
        network_byte_s=1 / (adapter_gb_s * 1e9),
        link_byte_s=1 / (8 * adapter_gb_s * 1e9),
        duplex=0,
    )


# Calibrations give the totals, and the profiler's ranges their division among the stages.
_CPU = Profile(
    name="cpu",
    compute_device="cpu",
    origin="2 ranks of an AMD EPYC, with shared memory and with sockets; a link of 10 Gbit/s",
    sources=dict.fromkeys(CONSTANTS, MEASURED)
    | dict.fromkeys(["job_s", "peer_s", "duplex", "network_s", "link_byte_s"], ASSUMED),
    call_s=4e-4,
    backward_s=9e-4,
    table_s=7e-6,
    gradient_s=2.2e-4,
    job_s=1e-6,
    route_bag_s=1.5e-8,
    route_id_s=4.4e-9,
    split_id_s=8e-9,
    repeat_id_s=7.5e-9,
    pool_id_s=2e-9,
    lookup_id_s=4e-9,
    sort_id_s=1.2e-8,
    update_row_s=1.6e-8,
    hot_byte_s=1e-11,
    buffer_byte_s=4.2e-11,
    cold_byte_s=9e-11,
    exchange_s=1e-5,
    peer_s=3e-5,
    network_s=1.9e-4,
    port_byte_s=9e-11,
    network_byte_s=4.7e-10,
    link_byte_s=8e-10,
    duplex=1,
)
_BUILT_IN = {
    "cpu": _CPU,
    # The 80 GB SXM parts. The A100's 108 multiprocessors at 1.41 GHz stand against 132 at 1.98.
    "a100": _gpu("a100", slowdown=1.7, memory_gb_s=2039, nvlink_gb_s=300, adapter_gb_s=25),
    "h100": _gpu("h100", slowdown=1, memory_gb_s=3350, nvlink_gb_s=450, adapter_gb_s=50),
}
