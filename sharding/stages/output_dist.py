"""Stage three: send the results back and assemble them. Its adjoint carries the gradients."""

from collections.abc import Callable, Iterable, Sequence
from operator import add

import numpy as np
import torch
from torch import Tensor

from sharding.base.torch_compat import profiled
from sharding.comm.transport import Awaitable
from sharding.kernels.routing import ALIGNMENT_BYTES, Matrices
from sharding.stages.backward import NodeToken, Received, ShardGradient, backward_coordinator
from sharding.stages.input_dist import Requests
from sharding.stages.lookup import Results
from sharding.stages.state import CollectionState
from sharding.stages.wire_dtype import Sizes

Gradients = Sequence[Tensor | None] | None


def output_dist(state: CollectionState, results: Results) -> Awaitable[Sequence[Tensor]]:
    """Return the finished outputs, tied to the backward pass if any table trains. Collective."""
    if isinstance(results, Results):
        results.requests.state.refuse_if_resharded()
    if not isinstance(results, Results) or results.requests.state is not state:
        raise TypeError(f"output_dist of {state.name} takes the result of its own lookup(...)")
    requests, outputs, send_buffer = results
    backend, call = state.backend, requests.call
    trains = torch.is_grad_enabled() and requests.mode.trains
    what = f"output_dist of {state.name}"
    fatal = state.context.fatal(what)
    with profiled("shardwise.results"), fatal:
        sent, received = (
            Sizes(t.result_bytes, t.raw_result_bytes) for t in (call.served, call.asked)
        )
        wait = state.wire.send(send_buffer, sent, received, requests.number, what)
    # Recorded now, since the ranks may wait for their results at different times.
    flowing = [True] if call.batch.pooled else call.trained[state.routing.lookup_table]
    token = record_call(requests, flowing) if trains else None

    def finish() -> Sequence[Tensor]:
        with profiled("shardwise.results"), fatal:
            recv_buffer = wait()
        with profiled("shardwise.assemble"):
            with fatal:
                if len(state.routing.remote):
                    backend.gather(backend.build_result_jobs(call, outputs, recv_buffer))
                backend.divide_means(call, outputs.tensors[0])
            return token.attach(outputs.tensors) if token else outputs.tensors

    return Awaitable(finish)


def record_call(
    requests: Requests,
    flowing: Iterable[bool],
    to_rows: Callable[[Gradients], Gradients] | None = None,
) -> NodeToken:
    """Make a call part of the backward pass; return what attaches its outputs to autograd.

    Args:
        to_rows: If the outputs were computed from the call's own, returns the gradients of those.
    """
    state = requests.state
    weights = [weight for weight in state.weights if weight.requires_grad]
    coordinator = backward_coordinator(state.context)
    token = coordinator.record(_Adjoint(requests, to_rows), flowing, weights)
    if state.dynamic:
        state.dynamic.pin(requests.call, coordinator.watch_call(requests.number))
    return token


class _Adjoint:
    """Sends one call's output gradients to the ranks that hold its rows."""

    def __init__(
        self, requests: Requests, to_rows: Callable[[Gradients], Gradients] | None
    ) -> None:
        self.state, self.number, self.mode, self.call = requests
        self._to_rows, self.starts_alone = to_rows, to_rows is None

    def exchange(self, gradients: Gradients, header: bytes) -> Callable[[], Received]:
        """Start to send the gradients and the header; return what waits. Collective."""
        state, call, backend, context = (
            self.state,
            self.call,
            self.state.backend,
            self.state.context,
        )
        what = f"the gradient exchange of {state.name}"
        peers = [rank for rank in state.groups.ranks if rank != context.rank]
        gradients = self._to_rows(gradients) if self._to_rows else gradients
        fatal, wait_for_headers = context.fatal(what), None
        if header and state.groups.count > 1:
            # Gradients stay in their group, so the header needs an exchange of its own.
            wait_for_headers, header = context.share_bytes(header, what), b""
        with profiled("shardwise.spread"), fatal:
            # Every peer's part opens with the header.
            skipped = len(header) + -len(header) % ALIGNMENT_BYTES
            raw = [skipped] * context.world_size
            raw[context.rank] = 0
            sent, received = (
                Sizes(list(map(add, raw, traffic.gradient_bytes)), raw)
                for traffic in (call.asked, call.served)
            )
            send_buffer, matrices = state.wire.new_buffer(sent.whole), self._as_matrices(gradients)
            if peers:
                backend.scatter_add(call, matrices, send_buffer, skipped)
        with profiled("shardwise.gradients"), fatal:
            backend.write_headers(send_buffer, peers, header)
            wait = state.wire.send(send_buffer, sent, received, -self.number, what)

        def finish() -> Received:
            with profiled("shardwise.gradients"), fatal:
                recv_buffer = wait()
            with profiled("shardwise.update"), fatal:
                own = self._join_own_columns(matrices)
                if state.dynamic:
                    state.dynamic.refresh(call)
                jobs = backend.build_update_jobs(call, own, send_buffer, recv_buffer, skipped)

            def read_headers() -> list[bytes]:
                context.wait_for_exchanges(what)
                return backend.read_headers(recv_buffer, peers, len(header))

            buffers = send_buffer, recv_buffer
            gradient = ShardGradient(state, call, jobs, self.mode.defers, buffers)
            return gradient, wait_for_headers() if wait_for_headers else read_headers

        return finish

    def _as_matrices(self, gradients: Gradients) -> Matrices:
        """Return FP32 gradients with contiguous rows. Equal rows (zeros, say) are stored once."""
        state, pooled, dims = (
            self.state,
            self.call.batch.pooled,
            self.state.routing.lookup_dims.tolist(),
        )
        dims, averages = [sum(dims)] if pooled else dims, pooled and state.routing.mean_runs
        matrices, zeros = [], None
        for gradient, dim in zip(gradients or [None] * len(dims), dims, strict=True):
            if gradient is None:
                if zeros is None:
                    zeros = torch.zeros(max(dims), dtype=torch.float32, device=state.context.device)
                gradient = zeros[:dim].expand(2, dim)
            elif gradient.stride(0) == 0 and len(gradient) and not averages:
                gradient = gradient[0].contiguous().expand(2, dim)
            elif gradient.stride(1) != 1 or gradient.stride(0) < dim or averages:
                gradient = state.context.buffers.take(gradient.shape, torch.float32).copy_(gradient)
                state.backend.divide_means(self.call, gradient)
            matrices.append(gradient)
        return state.routing.locate(matrices, pooled=pooled)

    def _join_own_columns(self, gradients: Matrices) -> Matrices:
        """Copy side by side the columns of each piece with several ranges, and point there."""
        routing, pooled = self.state.routing, self.call.batch.pooled
        if not routing.split_pieces:
            return gradients
        tensors, places = list(gradients.tensors), gradients.places.copy()
        for table, piece in routing.split_pieces.items():
            for lookup in np.flatnonzero(routing.lookup_table == table).tolist():
                whole = (
                    tensors[0][:, routing.lookup_columns[lookup] :] if pooled else tensors[lookup]
                )
                tensors.append(torch.cat([whole[:, c.start : c.stop] for c in piece.cols], dim=1))
                places[:, lookup] = tensors[-1].data_ptr(), 4 * piece.width * (whole.stride(0) > 0)
        return Matrices(tensors, places)
