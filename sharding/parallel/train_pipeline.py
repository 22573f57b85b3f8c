"""A training loop's step that sends the next batch's ids while this batch is computed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from planner.spec.options import FEATURE_OMITTED, IGNORED, torchrec_options
from sharding.base.pytrees import Path, find_jagged
from sharding.modules.sharded import ShardedCollection
from sharding.parallel.prefetch import PrefetchedInput, vote
from sharding.parallel.read_ahead import ReadAhead
from sharding.stages.lookup import Results

_Collection = ShardedCollection[Any]
# For each call of a collection in a step, where its features lie in the batch, if they do.
_Sources = dict[_Collection, list[Path | None]]
_PrefetchedInputs = dict[_Collection, list[PrefetchedInput | None]]


@torchrec_options(
    "apply_jit context_type pipeline_postproc",
    apply_jit=FEATURE_OMITTED,
    context_type=FEATURE_OMITTED,
    pipeline_postproc="features that the model computes are sent when it asks for them",
    dmp_collection_sync_interval_batches=IGNORED,
    enqueue_batch_after_forward=IGNORED,
    enable_inplace_copy_batch=IGNORED,
    free_features_storage_early=IGNORED,
    clear_data_dist_inputs=IGNORED,
)
class TrainPipelineSparseDist:
    """Runs steps with the results of a plain loop, reading one batch ahead.

    The next batch's ids travel, and its rows come into any caches, during this batch's step. That
    goes for features which the model passes from its batch to a collection unchanged. It learns
    from its first step which those are. On a GPU the next batch is copied and routed on a side
    stream.

    Args:
        model: A wrapped model. It takes a batch and returns `(loss, output)`.
        optimizer: `None` if every parameter is updated in backward, or none is.
        device: Where batches are moved. Defaults to the tables' device.
        custom_model_fwd: Called on each batch in place of `model`.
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
        self._model, self._optimizer, self._forward = model, optimizer, custom_model_fwd or model
        context = self._collections[0]._state.context
        self._side = context.side_stream
        self._read_ahead = ReadAhead(
            context.device if device is None else torch.device(device), self._side
        )
        self._sources: dict[bool, _Sources] = {}
        self._prefetched: _PrefetchedInputs = {}

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Run the next batch and return its output, or raise `StopIteration`. Collective.

        In training mode that is `zero_grad`, forward, backward and `step`; otherwise, forward.
        """
        if not isinstance(dataloader_iter, Iterator):
            raise TypeError(
                f"progress takes an iterator, got {type(dataloader_iter).__name__}; call iter() "
                f"on it once, outside the loop"
            )
        batch, coming = self._read_ahead.take(dataloader_iter)
        training, ready = self._model.training, self._prefetched
        if training and self._optimizer is not None:
            self._optimizer.zero_grad()
        sources = self._sources.get(training)
        with self._side.running():
            self._prefetched = _start(sources or {}, coming)
        with self._serving(ready) as calls:
            result = self._forward(batch)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"the model returned a {type(result).__name__}, but the pipeline needs (loss, "
                f"output); return both, or give custom_model_fwd="
            )
        if sources is None:
            self._sources[training] = self._agree_on_sources(batch, calls)
            with self._side.running():
                self._prefetched = _start(self._sources[training], coming)
        prefetched = [call for calls in self._prefetched.values() for call in calls if call]
        with self._side.running():
            for call in prefetched:
                call.send_ids()
            for call in prefetched:
                call.prefetch()
        if training:
            result[0].sum().backward()
            if self._optimizer is not None:
                self._optimizer.step()
        # Nothing is left on its way, so that any collective may come between two steps.
        for call in prefetched:
            call.wait()
        self._side.join()
        return result[1]

    def reset(self) -> None:
        """Forget the batches read ahead. Call it after rewinding an iterator in place."""
        self._read_ahead.clear()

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
