"""The seam between the stages and the kernels.

A back end is made once for each collection and plan. The stages hand it tensors on the tables'
device and get back byte counts for their exchanges; they never look inside a call or its jobs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.dynamic import DynamicKernels
from sharding.kernels.jobs import Flags, Ints
from sharding.kernels.memory import Buffers, upload
from sharding.kernels.routing import Batch, Matrices, RoutingTable
from sharding.kernels.updates import RowGradients, Update, Updates

# Starts copying a tensor to the host, and returns the function that waits for it.
Download: TypeAlias = Callable[[Tensor], Callable[[], Ints]]


class Parts(Protocol):
    """Some bytes for each rank, or from each, at the addresses in `places`."""

    places: Ints
    starts: list[int]
    tensors: Sequence[Tensor]

    @property
    def whole(self) -> Tensor:
        """All parts, where they follow each other in one tensor."""


class Traffic(NamedTuple):
    """A call's bytes for each rank. The results that are not FP32 come first, and are `raw`."""

    request_bytes: list[int]
    result_bytes: list[int]
    gradient_bytes: list[int]
    raw_result_bytes: list[int]


class Slots(NamedTuple):
    """The rows that a call's numbers stand for, in this rank's pieces of dynamic tables.

    Attributes:
        starts: `[ranks, bands]`, where each rank's numbers of each band begin in `rows`, or -1.
        rows: int32, -1 for an id that is not held.
    """

    starts: Ints
    rows: Tensor


class Queries(NamedTuple):
    """What rows are scored for.

    Attributes:
        values: FP32 `[dim, queries]`.
        errors: Times a row's largest value, each bounds the error of a query's score in FP32.
        min_norm: Unless it is 0, each row is first divided by its norm, or by this if it is more.
        max_norm: A row with a greater norm may not be scored.
    """

    values: Tensor
    errors: Tensor
    min_norm: float
    max_norm: float


class Quantizer(NamedTuple):
    """Kernels for contiguous FP32 rows, which give what `quant.codec` does without them.

    Attributes:
        row_range: Returns `[rows, 2]`, the least and the greatest values. -0.0 is less than 0.0,
            and one NaN makes both NaN.
        quantize: Takes rows, their `row_bounds` and a code's bits, and returns the stored bytes.
    """

    row_range: Callable[[Tensor], Tensor]
    quantize: Callable[[Tensor, Tensor, int], Tensor]


@dataclass(eq=False, kw_only=True)
class Call:
    """A routed batch. It lives as long as the call can still get a backward pass.

    Attributes:
        trained: For each table, whether the call's gradients reach it.
        asked: What this rank asks of the others, and `served`, what they ask of it. Both are
            known after `read_sizes`; `asked` is from the start, unless counts are on the device.
            In a world of one both are.
        requests: The other ranks' requests, once they have come.
        is_refused: Whether `read_sizes` has found that the kernels refused the batch.
        fault: After `defer_check`, one number on the device, which is not 0 for a refused batch.
        dynamic: What the stages keep of the ids of dynamic tables, if there are any.
        slots: Where those ids are. Lookup and update jobs are built to read them.
    """

    batch: Batch
    trained: Flags
    asked: Any = None
    served: Any = None
    requests: Any = None
    is_refused: bool = False
    fault: Tensor | None = None
    dynamic: Any = None
    slots: Slots | None = None


C = TypeVar("C", bound=Call)
J = TypeVar("J")


class Backend(ABC, Generic[C, J]):
    """The kernels of one collection on one device, for calls of type `C` and jobs of type `J`.

    Attributes:
        counts_on_device: Whether the host learns a batch's counts and errors only in `read_sizes`.
        directory_type: The directory of a cache whose rows the kernels find, if they can.
    """

    name: ClassVar[str]
    dynamic: ClassVar[DynamicKernels]
    counts_on_device: ClassVar[bool] = False
    directory_type: ClassVar[Any] = None
    quantizer: ClassVar[Quantizer | None] = None

    def __init__(self, routing: RoutingTable, device: torch.device, buffers: Buffers) -> None:
        self.routing, self.device, self.buffers = routing, device, buffers

    @staticmethod
    def check_device(device: torch.device) -> None:
        """Raise if the kernels cannot run on `device`."""

    def compile(self, kinds: Mapping[int, int | None], *, pooled: bool) -> None:
        """Make the kernels ready ahead of the first call, if that is quicker than on first use.

        Args:
            kinds: For each table that trains, the kind of its fused update, if it has one.
        """

    @abstractmethod
    def route(self, batch: Batch, trained: Flags) -> C | None:
        """Sort a batch's ids into cells. Return `None` if one is known to be out of range."""

    @abstractmethod
    def write_sizes(self, call: C, header: Sequence[int], words: Sequence[int]) -> Tensor:
        """Return `words[rank]` int64 values for each rank: the header, then its tiles' counts.

        If the kernels have refused the batch, the header's first word becomes 1.
        """

    @abstractmethod
    def read_sizes(
        self, call: C, messages: Any, header_words: int, download: Download
    ) -> Callable[[], Ints]:
        """Take the other ranks' messages, as uint8, if any; return what waits for their headers."""

    @abstractmethod
    def pack_requests(self, call: C, send_buffer: Parts) -> None:
        """Copy the routed ids into the requests for the other ranks."""

    @abstractmethod
    def new_outputs(self, call: C) -> Matrices:
        """Return a call's outputs, ready for its lookup and result jobs to fill."""

    @abstractmethod
    def build_lookup_jobs(
        self, call: C, tables: Matrices, outputs: Matrices, send_buffer: Parts | None
    ) -> J:
        """Return the jobs that read this rank's pieces, for all ranks' requests."""

    @abstractmethod
    def build_result_jobs(self, call: C, outputs: Matrices, recv_buffer: Parts) -> J:
        """Return the jobs that assemble the other ranks' results into the outputs."""

    @abstractmethod
    def build_update_jobs(
        self, call: C, gradients: Matrices, send_buffer: Parts, recv_buffer: Parts, skipped: int
    ) -> J:
        """Return the jobs whose adjoints add up to a call's gradient of this rank's pieces."""

    @abstractmethod
    def gather(self, jobs: J) -> None:
        """Run lookup or result jobs."""

    @abstractmethod
    def scatter_add(self, call: C, gradients: Matrices, send_buffer: Parts, skipped: int) -> None:
        """Write a gradient row for each result row received, `skipped` bytes into each part."""

    @abstractmethod
    def divide_means(self, call: C, pooled: Tensor) -> None:
        """Divide the averaged columns of a pooled matrix in place. It is its own adjoint.

        A rank sees just its own share of a bag, and an average of partial averages is not the
        bag's, so means are sums until the output is whole.
        """

    @abstractmethod
    def rows_read(self, call: C, jobs: J, tables: Sequence[int]) -> list[Any]:
        """Return the rows of each table's piece that lookup jobs read, as its store takes them."""

    @abstractmethod
    def use_slots(self, jobs: J, table: int, found: Any) -> None:
        """Point a table's lookup jobs at the slots that its store returned for `rows_read`."""

    @abstractmethod
    def sum_by_row(
        self, jobs: Sequence[J], tables: Sequence[int], scale: float
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each table's sorted rows and their scaled sums, over some calls' update jobs."""

    @abstractmethod
    def sum_and_update(
        self, jobs: Sequence[J], updates: Updates, scale: float, skip: Tensor | None
    ) -> None:
        """Do `sum_by_row` and `update` at once, unless a one-element `skip` is set."""

    @staticmethod
    @abstractmethod
    def update(steps: Sequence[tuple[Update, RowGradients]]) -> None:
        """Apply summed gradients to distinct rows of some pieces on one device."""

    @staticmethod
    @abstractmethod
    def fill_uniform(
        out: Tensor, key: int, rows: Tensor, columns: Tensor, dim: int, span: tuple[float, float]
    ) -> None:
        """Fill contiguous FP32 `out` with the hashed values of these int64 rows, within `span`."""

    @staticmethod
    def rows_above(
        rows: Tensor, encoding: int, queries: Queries, floors: Tensor, most: int
    ) -> tuple[Tensor, Tensor] | None:
        """Return the pairs of a query and a stored row whose exact score may be above its floor.

        With `None` the caller finds them by a matrix product: the back end has no faster way, there
        are more than about `most`, or a row's norm is NaN or too great.
        """
        return None

    @staticmethod
    def decode_rows(rows: Tensor, encoding: int, dim: int, places: Tensor) -> Tensor:
        """Return some of the rows that `rows_above` has taken, in FP32."""
        raise NotImplementedError

    def defer_check(self, call: C, record: Tensor, names: int) -> None:
        """Stand in for `read_sizes` in a world of one, if counts are on the device.

        The device writes any fault to `record`, a `FAULT` in pinned memory, unless it has one.
        """
        raise NotImplementedError

    def write_headers(self, send_buffer: Parts, ranks: Sequence[int], header: bytes) -> None:
        """Open the parts of some ranks with the same bytes."""
        if header and ranks:
            words = np.frombuffer(header + bytes(-len(header) % 8), np.int64)
            places = np.array(send_buffer.starts)[list(ranks), None] // 8 + np.arange(len(words))
            both = upload(np.stack([places.ravel(), np.tile(words, len(ranks))]), self.device)
            send_buffer.whole.view(torch.int64).index_copy_(0, both[0], both[1])

    def read_headers(self, recv_buffer: Parts, ranks: Sequence[int], size: int) -> list[bytes]:
        """Return the first bytes of the parts of some ranks. It waits for the device."""
        return [
            bytes(recv_buffer.tensors[rank][recv_buffer.starts[rank] :][:size].tolist())
            for rank in ranks
        ]
