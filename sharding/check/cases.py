"""The check's cases. Each returns what differs on this rank, and runs to its end on all of them."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import planner
from planner.spec.discovery import find_collections
from planner.spec.tables import DataType
from quant import quantize_inference_model
from quant.codec import decode, encode
from sharding import optim
from sharding.base.errors import InputError
from sharding.check.plain import DIM, EPS, LR, ROWS, Model, look_up, loss_of, make_batch, table_step
from sharding.kernels import select_backend
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.parallel.train_pipeline import TrainPipelineSparseDist
from sharding.parallel.weights import full_state_dict

_STEPS = 3
_OPTIMIZERS = ("RowWiseAdagrad", "SGD", "Adagrad", "Adam")
_WIDTHS = (DataType.INT8, DataType.INT4, DataType.INT2, DataType.FP16)
_Layout = Callable[..., Any]
_Loop = Callable[[DistributedModelParallel, Any], Iterator[Mapping[str, Tensor]]]


def list_cases(device: torch.device) -> dict[str, Callable[[], list[str]]]:
    """Return the cases that suit the running job, by name."""
    ranks = _place()[1]
    hosts = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    layouts: dict[str, _Layout] = {
        "table_wise": partial(planner.table_wise, ranks - 1),
        "row_wise": planner.row_wise,
        "column_wise": planner.column_wise,
        "data_parallel": lambda route: planner.data_parallel(),
        "table_row_wise": partial(planner.table_row_wise, hosts - 1),
        "table_column_wise": partial(planner.table_column_wise, hosts - 1),
        "grid_shard": partial(planner.grid_shard, range(hosts)),
        "row_wise behind a cache": partial(planner.row_wise, cache_ratio=0.2),
    }
    cases: dict[str, Callable[[], list[str]]] = {}
    for index, (name, layout) in enumerate(layouts.items()):
        optimizer, width, fused = (
            _OPTIMIZERS[index % 4],
            _WIDTHS[index % 4],
            index < 4 or index == 7,
        )
        title = f"{name}: {optimizer}{' in backward' * fused}, then {width.name} serving"
        cases[title] = partial(_train_and_serve, device, layout, optimizer, width, fused=fused)
    cases["column_wise: PartialRowWiseAdam in backward"] = partial(
        _train_and_serve, device, planner.column_wise, "PartialRowWiseAdam", None, fused=True
    )
    run = partial(_train_and_serve, device, optimizer="RowWiseAdagrad", width=None, fused=True)
    for replicas in [n for n in sorted({2, ranks}) if n > 1 and not ranks % n]:
        cases[f"row_wise in {replicas} replica groups, through the pipeline"] = partial(
            run, planner.row_wise, loop=_pipelined, replicas=replicas
        )
    cases["the pipeline, with a cache"] = partial(
        run, layouts["row_wise behind a cache"], loop=_pipelined
    )
    cases["a bad id on the last rank"] = partial(run, planner.row_wise, loop=_after_a_bad_batch)
    if ranks == 1 and device.type == "cuda" and select_backend(device).counts_on_device:
        cases["a CUDA graph"] = partial(run, planner.row_wise, loop=_replayed, deferred_errors=True)
    return cases


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _step(model: DistributedModelParallel, optimizer: Any, batch: Any) -> Mapping[str, Tensor]:
    optimizer.zero_grad()
    loss, outputs = model(batch)
    loss.backward()
    optimizer.step()
    return {name: each.detach() for name, each in outputs.items()}


def _batches(device: torch.device) -> Iterator[Any]:
    return (make_batch(step, _place()[0]).to(device) for step in range(_STEPS))


def _plainly(model: DistributedModelParallel, optimizer: Any) -> Iterator[Mapping[str, Tensor]]:
    return (_step(model, optimizer, batch) for batch in _batches(model.device))


def _pipelined(model: DistributedModelParallel, optimizer: Any) -> Iterator[Mapping[str, Tensor]]:
    pipeline, batches = TrainPipelineSparseDist(model, optimizer), _batches(torch.device("cpu"))
    return (pipeline.progress(batches) for _ in range(_STEPS))


def _after_a_bad_batch(
    model: DistributedModelParallel, optimizer: Any
) -> Iterator[Mapping[str, Tensor]]:
    (rank, ranks), bad = _place(), next(_batches(model.device))
    bad.values()[0] += ROWS["sum"] * (rank == ranks - 1)
    try:
        with torch.no_grad():
            model(bad)
    except InputError:
        return _plainly(model, optimizer)
    raise RuntimeError("an id outside its table was not refused")


def _replayed(model: DistributedModelParallel, optimizer: Any) -> Iterator[Mapping[str, Tensor]]:
    (batch, *later), graph, stream = (
        _batches(model.device),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        outputs = _step(model, optimizer, batch)
    stream.synchronize()
    yield outputs
    with torch.cuda.graph(graph, stream=stream):
        outputs = _step(model, optimizer, batch)
    for each in later:
        batch.values().copy_(each.values())
        graph.replay()
        model.check_errors()
        yield outputs


def _train_and_serve(
    device: torch.device,
    layout: _Layout,
    optimizer: str,
    width: DataType | None,
    *,
    fused: bool,
    loop: _Loop = _plainly,
    replicas: int = 1,
    **options: Any,
) -> list[str]:
    torch.manual_seed(0)
    (rank, ranks), source, kind, problems = _place(), Model(), getattr(optim, optimizer), []
    plain = {name: each.clone().requires_grad_() for name, each in _tables(source).items()}
    arguments = {"lr": LR} if optimizer == "SGD" else {"lr": LR, "eps": EPS}
    if fused:
        optim.apply_optimizer_in_backward(
            kind, [*source.bags.parameters(), *source.sequences.parameters()], arguments
        )
    routes = {"sum": "bags", "mean": "rows", "sequence": "rows"}
    plans = {
        path: planner.construct_module_sharding_plan(
            each, {n: layout(route=routes[n]) for n in _tables(each)}, world_size=ranks // replicas
        )
        for path, each in find_collections(source).items()
    }
    model = DistributedModelParallel(
        source, device=device, plan=planner.ShardingPlan(plans, replicas=replicas), **options
    )
    own = optim.SGD([source.bias], lr=LR) if fused else kind(model.parameters(), **arguments)
    step_plain = table_step(optimizer, list(plain.values()))

    for step, outputs in enumerate(loop(model, own)):
        expected = [look_up(plain, make_batch(step, each)) for each in range(ranks)]
        problems += _differences(f"the output at step {step}", outputs, expected[rank])
        torch.stack([loss_of(each) for each in expected]).sum().backward()
        for table in plain.values():
            # Dividing last keeps a sum that cancels at exactly zero, which Adam would magnify.
            table.grad = None if table.grad is None else table.grad.coalesce() / ranks
        with torch.sparse.check_sparse_tensor_invariants():
            step_plain()
        for table in plain.values():
            table.grad = None
    trained = _tables(model)
    problems += _differences("the trained rows", trained, plain)
    if fused:
        sizes = [make_batch(0, each).stride() for each in range(ranks)]
        bias = torch.tensor(-LR * _STEPS * sum(sizes) / ranks)
        problems += _differences("the dense parameter", {"bias": source.bias}, {"bias": bias})
    if width is not None:
        served, batch = (
            quantize_inference_model(model, quantization_dtype=width),
            make_batch(0, rank),
        )
        rows = {name: decode(encode(each, width), width, DIM) for name, each in trained.items()}
        with torch.no_grad():
            outputs = served(batch.to(device))[1]
        problems += _differences(f"the {width.name} output", outputs, look_up(rows, batch))
    return problems


def _tables(model: Any) -> dict[str, Tensor]:
    """Return the whole tables, on CPU. Collective."""
    state = full_state_dict(model).items()
    return {key.split(".")[-2]: value.cpu() for key, value in state if key.endswith(".weight")}


def _differences(
    what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> list[str]:
    problems = []
    for name, wanted in expected.items():
        # Sums differ in their order, so by a few roundings of their largest term.
        allowed = 1e-5 * float(wanted.detach().abs().max())
        error = float((found[name].detach().cpu() - wanted.detach()).abs().max())
        if not error <= allowed:
            problems.append(
                f"{what} of {name!r} is off by {error:.3g}, and may be by {allowed:.3g}"
            )
    return problems
