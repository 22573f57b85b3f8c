"""A training loop's step, which prepares the next batch while this one is computed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from planner.spec.options import FEATURE_OMITTED, IGNORED, torchrec_options
from sharding.base.pytrees import Path, find_jagged
from sharding.base.streams import SideStream
from sharding.modules.sharded import ShardedCollection
from sharding.parallel.prefetch import PrefetchedInput, vote
from sharding.parallel.read_ahead import ReadAhead
from sharding.stages.lookup import Results

_Collection = ShardedCollection[Any]
# For each call of a collection in a step, where its features lie in the batch, if they do.
_Sources = dict[_Collection, list[Path | None]]
_PrefetchedInputs = dict[_Collection, list[PrefetchedInput | None]]


@torchrec_options("enable_inplace_copy_batch", enable_inplace_copy_batch=IGNORED)
class TrainPipelineBase:
    """Runs steps with the results of a plain loop, reading and moving one batch ahead.

    Args:
        model: Takes a batch and returns `(loss, output)`. It need not be wrapped.
        optimizer: `None` if every parameter is updated in backward, or none is.
        device: Where batches are moved. Defaults to the device of the model's first parameter.
        custom_model_fwd: Called on each batch in place of `model`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str | None = None,
        custom_model_fwd: Callable[[Any], tuple[Tensor, Any]] | None = None,
    ) -> None:
        self._model, self._optimizer, self._forward = model, optimizer, custom_model_fwd or model
        own = next((param.device for param in model.parameters()), "cpu")
        self._device = torch.device(own if device is None else device)
        self._side = self._side_stream()
        self._read_ahead = ReadAhead(self._device, self._side)

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Run the next batch and return its output, or raise `StopIteration`. Collective.

        In training mode that is `zero_grad`, forward, backward and `step`; otherwise, forward.
        """
        if not hasattr(dataloader_iter, "__next__"):
            raise TypeError(
                f"progress takes an iterator, got {type(dataloader_iter).__name__}; call iter() "
                f"on it once, outside the loop"
            )
        batch, coming = self._read_ahead.take(dataloader_iter)
        training = self._model.training
        if training and self._optimizer is not None:
            self._optimizer.zero_grad()
        loss, output = self._run_forward(batch, coming)
        if training:
            self._backward(loss)
            self._optimizer_step()
        self._end_step()
        return output

    def reset(self) -> None:
        """Forget the batches read ahead. Call it after rewinding an iterator in place."""
        self._read_ahead.clear()

    # Subclasses of TorchRec's pipelines override these two.
    def _backward(self, losses: Tensor) -> None:
        losses.sum().backward()

    def _optimizer_step(self) -> None:
        if self._optimizer is not None:
            self._optimizer.step()

    def _side_stream(self) -> SideStream:
        return SideStream(self._device)

    def _run_forward(self, batch: Any, coming: Any) -> Sequence[Any]:
        result = self._forward(batch)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"the model returned a {type(result).__name__}, but the pipeline needs (loss, "
                f"output); return both, or give custom_model_fwd="
            )
        return result

    def _end_step(self) -> None:
        self._side.join()


@torchrec_options(
    "apply_jit context_type pipeline_postproc custom_model_fwd",
    apply_jit=FEATURE_OMITTED,
    context_type=IGNORED,
    pipeline_postproc=IGNORED,
    dmp_collection_sync_interval_batches=IGNORED,
    enqueue_batch_after_forward=IGNORED,
    enable_inplace_copy_batch=IGNORED,
    free_features_storage_early=IGNORED,
    clear_data_dist_inputs=IGNORED,
)
class TrainPipelineSparseDist(TrainPipelineBase):
    """A `TrainPipelineBase` for a wrapped model, which also sends the next batch's ids early.

    They travel, and their rows come into any caches, during this batch's step. That goes for
    features which the model passes from its batch to a collection unchanged. It learns from its
    first step which those are. On a GPU the next batch is copied and routed on a side stream.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str | None = None,
        execute_all_batches: bool = True,
        *,
        custom_model_fwd: Callable[[Any], tuple[Tensor, Any]] | None = None,
    ) -> None:
        if not execute_all_batches:
            raise ValueError("execute_all_batches=False is not supported; no batch is ever dropped")
        self._collections = [m for m in model.modules() if isinstance(m, ShardedCollection)]
        if not self._collections:
            raise ValueError(
                f"the {type(model).__name__} has no sharded collection; wrap it in "
                f"DistributedModelParallel before making the pipeline"
            )
        device = self._collections[0].device if device is None else device
        super().__init__(model, optimizer, device, custom_model_fwd)
        self._sources: dict[bool, _Sources] = {}
        self._prefetched: _PrefetchedInputs = {}

    def detach(self) -> nn.Module:
        """Return the model. Between steps it is never attached, and may be called as it is."""
        return self._model

    def attach(self, model: nn.Module | None = None, sparse_dist: bool = True) -> None:
        """Do nothing, as each step attaches the model by itself. Another model is refused."""
        if model not in (None, self._model):
            raise ValueError("a pipeline keeps its model; make a new pipeline for the other one")

    def _side_stream(self) -> SideStream:
        return self._collections[0]._state.context.side_stream

    def _run_forward(self, batch: Any, coming: Any) -> Sequence[Any]:
        training, ready = self._model.training, self._prefetched
        sources = self._sources.get(training)
        with self._side.running():
            self._prefetched = _start(sources or {}, coming)
        with self._serving(ready) as calls:
            result = super()._run_forward(batch, coming)
        if sources is None:
            self._sources[training] = self._agree_on_sources(batch, calls)
            with self._side.running():
                self._prefetched = _start(self._sources[training], coming)
        with self._side.running():
            for call in self._early_calls():
                call.send_ids()
            for call in self._early_calls():
                call.prefetch()
        return result

    def _end_step(self) -> None:
        # Nothing is left on its way, so that any collective may come between two steps.
        for call in self._early_calls():
            call.wait()
        super()._end_step()

    def _early_calls(self) -> list[PrefetchedInput]:
        return [call for calls in self._prefetched.values() for call in calls if call]

    @contextmanager
    def _serving(self, ready: _PrefetchedInputs) -> Iterator[dict[_Collection, list[Any]]]:
        """Answer the collections' calls from `ready`, and yield the features of each call."""
        calls, waiting = defaultdict(list), {each: deque(own) for each, own in ready.items()}

        def serve(collection: _Collection, features: Any) -> Results | None:
            calls[collection].append(features)
            call = waiting[collection].popleft() if waiting.get(collection) else None
            if call:
                return call.look_up(collection._state, features)
            # A rank that is out of step may be voting, and would wait for this one.
            if any(map(any, ready.values())):
                vote(collection._state, None)()
            return None

        for collection in self._collections:
            collection._look_up_prefetched = partial(serve, collection)
        try:
            yield calls
        finally:
            for collection in self._collections:
                collection._look_up_prefetched = None

    def _agree_on_sources(self, batch: Any, calls: dict[_Collection, list[Any]]) -> _Sources:
        """Return the sources of the calls that have one on every rank. Collective."""
        paths = {id(features): path for path, features in find_jagged(batch).items()}
        sources = {}
        for collection in self._collections:
            own = [paths.get(id(features)) for features in calls[collection]]
            everyone = collection._state.context.gather(
                [p is not None for p in own], "the pipeline"
            )
            found = map(all, zip(*everyone, strict=False))
            sources[collection] = [p if has else None for p, has in zip(own, found, strict=False)]
        return sources


def _start(sources: _Sources, batch: Any) -> _PrefetchedInputs:
    """Start a batch's calls. A rank that lacks the features starts them too, to be refused."""
    features = find_jagged(batch)
    return {
        collection: [
            None if p is None else PrefetchedInput(collection._state, features.get(p)) for p in own
        ]
        for collection, own in sources.items()
    }
