"""Putting shardwise in the place of TorchRec's classes. Only the launcher calls this."""

import importlib
import multiprocessing.spawn
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torchrec.distributed
from torchrec.distributed import model_parallel
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.train_pipeline import train_pipelines

from sharding.interop.model_parallel import DistributedModelParallel, DMPCollection
from sharding.modules.sharded import ShardedCollection
from sharding.parallel.read_ahead import QueuedReadAhead
from sharding.parallel.train_pipeline import TrainPipelineSparseDist

_USE_WRAPPER = "wrap the model in DistributedModelParallel"
_USE_PIPELINE = "use TrainPipelineSparseDist"
# What would shard on TorchRec's own engine, or needs its sharded modules, and the way out.
_REFUSED = {
    "model_parallel": {"HybridEvalDMP": _USE_WRAPPER},
    "shard": dict.fromkeys(["shard", "shard_modules"], _USE_WRAPPER),
    "utils": {
        "get_unsharded_module_names": "the tables are in the collections that the plan names"
    },
    "train_pipeline.train_pipelines": dict.fromkeys(
        ["TrainPipelineSemiSync", "TrainPipelineSparseDistCompAutograd", "TrainPipelinePT2"],
        _USE_PIPELINE,
    ),
}


@cache
def substitute() -> None:
    """Change the imported TorchRec, in this process and in those that it spawns."""
    model_parallel.DistributedModelParallel = DistributedModelParallel
    torchrec.distributed.DistributedModelParallel = DistributedModelParallel
    model_parallel.DMPCollection = DMPCollection
    _substitute_pipeline(train_pipelines.TrainPipelineSparseDist)
    _allow_constrained_layouts()
    for path, ways_out in _REFUSED.items():
        module = importlib.import_module(f"torchrec.distributed.{path}")
        for name, way_out in ways_out.items():
            if isinstance(theirs := getattr(module, name, None), type):
                theirs.__init__ = _refusal(name, way_out)  # type: ignore[misc]
            else:
                setattr(module, name, _refusal(name, way_out))
                if getattr(torchrec.distributed, name, None) is theirs:
                    setattr(torchrec.distributed, name, getattr(module, name))
    _substitute_in_spawned_processes()


def _substitute_pipeline(theirs: Any) -> None:
    """Make TorchRec's class return ours. A subclass keeps TorchRec's code, whose hooks it needs."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        modules = model.modules() if cls is theirs and model is not None else ()
        if any(isinstance(each, ShardedCollection) for each in modules):
            ours = TrainPipelineSparseDist(*args, **kwargs)
            ours._read_ahead = QueuedReadAhead(ours._device, ours._side)
            return ours
        return object.__new__(cls)

    theirs.__new__ = staticmethod(new)
    theirs.register(TrainPipelineSparseDist)


def _allow_constrained_layouts() -> None:
    """Let TorchRec's planner split rows on CPU too, where constraints leave no other way."""
    choose = EmbeddingEnumerator._filter_sharding_types

    def choose_with_rows(self: Any, name: str, allowed: list[str], *rest: Any) -> list[str]:
        wanted = getattr((self._constraints or {}).get(name), "sharding_types", None) or ()
        if self._compute_device == "cpu" and not set(wanted) & set(allowed):
            allowed = [*allowed, *wanted]
        return choose(self, name, allowed, *rest)

    EmbeddingEnumerator._filter_sharding_types = choose_with_rows


def _refusal(name: str, way_out: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"shardwise cannot stand in for TorchRec's {name}; {way_out}")

    return refuse


class _SubstituteOnLoad:
    def __reduce__(self) -> Any:
        return substitute, ()


def _substitute_in_spawned_processes() -> None:
    """Ranks from `mp.spawn` or `elastic_launch` would otherwise run on TorchRec, and not say so.

    A new process unpickles this data before it imports the program.
    """
    prepare = multiprocessing.spawn.get_preparation_data
    added = {"shardwise": _SubstituteOnLoad()}
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | added
