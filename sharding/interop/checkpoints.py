"""Loading what TorchRec saved through `torch.distributed.checkpoint`."""

import math
import os
import re
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from planner.spec.documents import local_path
from planner.spec.errors import suggest
from sharding.base.errors import CheckpointError
from sharding.comm.objects import run_and_sync_errors
from sharding.modules.model_state import ModelState, NamedParamGroup, Optimizers, find_process_group
from sharding.optim.base import TableOptimizer
from sharding.optim.fused import FusedOptimizer
from sharding.optim.state_dicts import whole_state
from sharding.optim.tables import make_state
from sharding.tables.boxes import tiles, whole_box
from sharding.tables.configs import TableConfig
from sharding.tables.info import TableInfo
from sharding.tables.piece_tensor import fill_from, whole_shape
from sharding.tables.torchrec_rows import (
    KERNELS,
    SPLIT_SUFFIXES,
    convert_rows,
    fits_ours,
    fits_torchrec,
    refuse_hashed,
)

_WHAT = "loading a TorchRec checkpoint"


def load_torchrec_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    prefix: str | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Fill a model, under any plan, from a folder that `dcp.save` wrote of a TorchRec model.

    **The folder's metadata is a pickle, and reading it can run any code: load only what you
    trust.** It also has no checksums. Collective. For quantized tables, quantize the model first.

    Args:
        optimizer: One or a list, whose state was saved from TorchRec's keyed optimizers. Fused
            tables get any state that was saved for them, unless it is `False`.
        prefix: The prefix of the saved names, such as "model.". Inferred if only one fits.
    """
    import torch.distributed.checkpoint as dcp

    group = find_process_group(model, process_group)

    def prepare() -> _LoadPlan:
        reader: Any = dcp.FileSystemReader(local_path(path, CheckpointError))
        # Quantized tables are loaded one by one, and each load would parse the metadata again.
        reader.read_metadata = cache(reader.read_metadata)
        try:
            saved = reader.read_metadata().state_dict_metadata
        except Exception as error:
            raise CheckpointError(f"cannot read {Path(path, '.metadata')}: {error!r}") from error
        plan = _LoadPlan(path, saved, partial(dcp.load, storage_reader=reader, no_dist=True))
        model_state = ModelState(model, optimizer)
        start = _find_prefix(path, saved, model_state) if prefix is None else prefix
        for name, value in model_state.state_dict.items():
            if info := model_state.tables.get(name):
                _add_table(plan, start + name, value, info)
            elif isinstance(value, Tensor):
                plan.add(start + name, value)
        plan.after_load.append(partial(model_state.load_dense, model_state.state_dict))
        for named in model_state.groups:
            is_optional = optimizer is None and isinstance(named.optimizer, FusedOptimizer)
            for name in named.params:
                _add_optimizer_state(plan, named, name, model_state, is_optional=is_optional)
        return plan

    def fill() -> None:
        plan.read(plan.targets, f"{path} is damaged, and the model is partly loaded")
        for finish in plan.after_load:
            finish()

    with torch.no_grad():
        plan = run_and_sync_errors(group, prepare, _WHAT)
        run_and_sync_errors(group, fill, _WHAT)


class _LoadPlan:
    """The tensors to fill, by their saved names, and what to do once they are."""

    def __init__(
        self, path: str | os.PathLike[str], saved: Mapping[str, Any], load: Callable[[Any], object]
    ) -> None:
        self.path, self.saved, self._load = path, saved, load
        self.targets: dict[str, Any] = {}
        self.after_load: list[Callable[[], object]] = []

    def add(self, key: str, target: Tensor) -> None:
        """Plan to fill a tensor, or raise if the saved one does not fit."""
        stored, shape = self.stored(key), whole_shape(target)
        self.require(key, tuple(stored.size) == shape, f"is {list(stored.size)}, not {list(shape)}")
        dtype = stored.properties.dtype
        are_floats = dtype.is_floating_point and target.is_floating_point()
        self.require(key, are_floats or dtype == target.dtype, f"is {dtype}, not {target.dtype}")
        self.targets[key] = target

    def stored(self, key: str) -> Any:
        """Return a tensor's metadata, or raise if any of it is absent. DCP would leave a gap."""
        stored: Any = self.saved.get(key)
        if not hasattr(stored, "chunks"):
            raise CheckpointError(f"{self.path} has no tensor {key!r}; {suggest(key, self.saved)}")
        shape, chunks = tuple(stored.size), stored.chunks
        boxes = [
            tuple(range(a, a + n) for a, n in zip(c.offsets, c.sizes, strict=True)) for c in chunks
        ]
        is_whole = not math.prod(shape) or tiles([b for b in boxes if all(b)], whole_box(shape))
        self.require(key, is_whole, "lacks some rank's part")
        return stored

    def read(self, targets: dict[str, Any], failure: str) -> None:
        """Fill tensors from the folder, or raise an error that begins with `failure`."""
        from torch.distributed.checkpoint import CheckpointException

        try:
            self._load(targets)
        except (Exception, CheckpointException) as error:
            raise CheckpointError(f"{failure}: {str(error).strip()[-300:]}") from error

    def read_whole(self, dtypes: Mapping[str, torch.dtype], failure: str) -> dict[str, Tensor]:
        """Return whole tensors on CPU, in the given types."""
        tensors = {
            key: torch.empty(self.stored(key).size, dtype=dtype, device="cpu")
            for key, dtype in dtypes.items()
        }
        self.read(tensors, failure)
        return tensors

    def require(self, key: str, condition: bool, problem: str) -> None:
        """Raise, naming a saved tensor and its `problem`, unless the condition holds."""
        if not condition:
            raise CheckpointError(f"{key!r} in {self.path} {problem}, and nothing was loaded")


def _add_table(plan: _LoadPlan, key: str, target: Tensor, info: TableInfo) -> None:
    # The metadata of TorchRec's sharded codes says FP32, so the split form shows only by name.
    is_split = any(key + SPLIT_SUFFIXES[0] + end in plan.saved for end in ("", ".0"))
    is_quantized = is_split or plan.stored(key).properties.dtype == torch.uint8
    plan.require(
        key,
        info.is_for_serving or not is_quantized,
        "is quantized; call quantize_inference_model first",
    )
    try:
        refuse_hashed(info.config)
        if is_quantized:
            # Read it twice: now to check it, and later to keep it. Only one is ever in memory.
            read = _quantized_reader(plan, key, info.config)
            read()
            plan.after_load.append(lambda: fill_from(target, read()))
        else:
            plan.add(key, target)
    except ValueError as error:
        plan.require(key, False, str(error))


def _quantized_reader(plan: _LoadPlan, key: str, config: TableConfig) -> Callable[[], Tensor]:
    """Return a function that reads a whole quantized table, in our format."""
    kernel_prefix = "".join(part + "." for part in key.split(".")[:-3]) + KERNELS
    kernel_keys = (name for name in plan.saved if name.startswith(kernel_prefix))
    types = {name: plan.stored(name).properties.dtype for name in kernel_keys}
    kernels = plan.read_whole(types, f"{plan.path} is damaged")
    # A list, which has an entry for each column shard, is saved as `<name>.0`, `<name>.1` and on.
    split_keys = [
        [name for name in plan.saved if f"{name}.".startswith(f"{key}{end}.")]
        for end in SPLIT_SUFFIXES
    ]
    dtypes = {key: torch.uint8} | dict.fromkeys(chain(*split_keys), torch.float16)
    failure = (
        f"{key!r} in {plan.path} is damaged, or has TorchRec's INT4 or INT2 shards, which DCP "
        f"cannot read back; for those, give its model's state_dict() to load_state_dict"
    )

    def read() -> Tensor:
        tensors = plan.read_whole(dtypes, failure)
        rows, split = tensors[key], [[tensors[n] for n in names] for names in split_keys if names]
        is_bare = not split and not kernels and rows.shape[:-1] == (config.num_embeddings,)
        if is_bare and fits_ours(config, rows) and not fits_torchrec(config, rows):
            return rows
        return convert_rows(config, rows, split, kernels)

    return read


def _find_prefix(path: object, saved: Mapping[str, Any], model_state: ModelState) -> str:
    names = [name for name, value in model_state.state_dict.items() if isinstance(value, Tensor)]
    found = [
        {key.removesuffix(name) for key in saved if f".{key}".endswith(f".{name}")}
        for name in names[:1] + names[-1:]
    ]
    either = sorted(set().union(*found), key=lambda p: (-sum(p + n in saved for n in names), p))
    fitting = [each for each in either if all(each + name in saved for name in names)]
    if len(fitting) > 1 and "" not in fitting:
        raise CheckpointError(f"{path} has the model's names after each of {fitting}; give prefix=")
    return either[0] if either else ""


def _state_keys(plan: _LoadPlan, name: str, model_state: ModelState) -> dict[str, str]:
    """Return a parameter's keys by entry. They end in `state.[<optimizer>.]<name>.<entry>`."""
    longer = [other for other in model_state.state_dict if other.endswith(f".{name}")]
    pattern, keys = re.compile(rf"(?:.*\.)?state\.((?:.*\.)?{re.escape(name)})\.(.+)"), {}
    for key in (key for key in plan.saved if name in key):
        found = pattern.fullmatch(key)
        if found and not any(f".{found[1]}".endswith(f".{other}") for other in longer):
            plan.require(key, found[2] not in keys, "is one of two states for its parameter")
            keys[found[2]] = key
    return keys


def _add_optimizer_state(
    plan: _LoadPlan,
    named: NamedParamGroup,
    name: str,
    model_state: ModelState,
    *,
    is_optional: bool,
) -> None:
    param, optimizer, info = named.params[name], named.optimizer, model_state.tables.get(name)
    keys = _state_keys(plan, name, model_state)
    if not keys:
        is_stateless = named.kind == "SGD" and not named.group.get("momentum")
        is_fine = is_optional or is_stateless or not param.requires_grad
        plan.require(name, is_fine, "has no optimizer state; load without the optimizer")
        return
    if info is None:
        state = {}
        for entry, key in keys.items():
            stored = plan.saved[key]
            plan.require(key, hasattr(stored, "size"), "is no tensor; load without the optimizer")
            is_like = stored.size == param.shape and entry != "step"
            state[entry] = (
                torch.empty_like(param)
                if is_like
                else torch.empty(stored.size, dtype=stored.properties.dtype)
            )
            plan.add(key, state[entry])
    else:
        # FBGEMM's name for Adagrad's sums; replicated tables have the optimizer's own.
        key = keys.get(f"{info.config.name}.momentum1", keys.get("sum", ""))
        if not key:
            warnings.warn(
                f"TorchRec left the replicated table {info.config.name!r} to its dense optimizer, "
                f"whose state {list(keys)} is not loaded",
                stacklevel=1,
            )
            return
        is_adagrad = isinstance(optimizer, TableOptimizer) and named.kind.endswith("Adagrad")
        problem = f"has state {list(keys)}, which {named.kind} cannot take; pass optimizer=False"
        # Both Adams save their first moment as `momentum1` too.
        is_adam = any(f"{info.config.name}.{each}" in keys for each in ("momentum2", "exp_avg_sq"))
        plan.require(name, is_adagrad and not is_adam, problem)
        state = make_state(param, optimizer._method(named.group), named.group)  # type: ignore[attr-defined]
        target, size = whole_state(param, state["sum"]), plan.saved[key].size
        rows = info.config.num_embeddings
        if target.dim() == 1 and size != (rows,) and size[1:] in ((), (1,)) and not size[0] % rows:
            # Each column shard had sums of its own mean square, so their mean is the row's.
            plan.add(key, by_shard := torch.empty(size, device="cpu"))
            plan.after_load.append(lambda: fill_from(target, by_shard.view(-1, rows).mean(0)))
        else:
            plan.add(key, target)
    plan.after_load.append(partial(optimizer.state.__setitem__, param, state))
