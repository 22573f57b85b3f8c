"""What the kernels compile to, and what a step launches and waits for."""

import importlib
import pkgutil
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sharding.kernels
from planner import DataType, table_wise
from quant import quantize_inference_model
from sharding import (
    DistributedModelParallel,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
    optim,
)
from tests.support.launches import compile_launches, gpu_tiles, interpreted, recorded_launches
from tests.support.models import cached, kernels, outputs, shard, total, trainer, world_size
from tests.support.options import exhaustive
from tests.support.parity import random_batch
from tests.support.ranks import on_ranks, run

pytestmark = interpreted
DIMS = (16, 32, 64, 250, 128, 256)
JOBS = range(len(DIMS) + 1)


def _launches_of_a_job(index):
    """Return the launches of a job that trains and serves. Its options follow from its number."""
    dim, is_pooled, weighted = DIMS[index], index != 2, index in (1, 3)
    data_type = (DataType.FP32, DataType.FP16, DataType.FP32, DataType.BF16)[index % 4]
    kind = (optim.RowWiseAdagrad, optim.Adam, optim.SGD, optim.Adagrad)[index % 4]
    options = {"pooling": PoolingType.SUM if weighted else PoolingType.MEAN} if is_pooled else {}
    config = EmbeddingBagConfig if is_pooled else EmbeddingConfig
    configs = [config(20, dim, name, data_type, [name], **options) for name in "abc"]
    configs[0].padding_idx, configs[1].hash_ids = 0, index == 0
    if index in (1, 5):
        configs[2] = replace(
            configs[2], num_embeddings=256 + 20 * (index == 1), dynamic=DynamicIds(ttl_steps=1)
        )
    source = (
        EmbeddingBagCollection(configs, weighted) if is_pooled else EmbeddingCollection(configs)
    )
    layouts = {
        "a": "row_wise",
        "b": "data_parallel",
        "c": cached("row_wise", 0.5) if index % 3 == 0 else "row_wise",
    }
    features = random_batch(configs, 3, 3, torch.Generator().manual_seed(0))
    with kernels("triton"), gpu_tiles(), recorded_launches() as launches:
        model, optimizer = trainer(source, [layouts], kind, index != 3, lr=0.1)
        # From its third step on, a dynamic table looks for ids that have expired.
        for _ in range(3 if index == 5 else 1):
            total(model(features)).backward()
            optimizer.step()
        width = (DataType.INT8, DataType.INT4, DataType.INT2, DataType.FP16)[index % 4]
        quantize_inference_model(model, quantization_dtype=width)(features)
    return launches


@cache
def _recorded(index):
    """Return the launches of one job on several ranks, or after the last, of a world of one."""
    if index < len(DIMS):
        return run(3 if index == 0 else 2, _launches_of_a_job, index)[0]
    with kernels("triton"), gpu_tiles(), recorded_launches() as deferred:
        source = EmbeddingCollection([EmbeddingConfig(5, 512, "a")])
        optim.apply_optimizer_in_backward(optim.RowWiseAdagrad, source.parameters(), {})
        one = torch.ones(1, dtype=torch.int64)
        model = DistributedModelParallel(source, deferred_errors=True)
        total(model(KeyedJaggedTensor(["a"], one, lengths=one))).backward()
    return deferred


def _kernel_names():
    from sharding.kernels.triton.launch import Kernel

    folder = importlib.import_module(f"{sharding.kernels.__name__}.triton")
    for module in pkgutil.iter_modules(folder.__path__):
        for name, each in vars(importlib.import_module(f"{folder.__name__}.{module.name}")).items():
            if isinstance(each, Kernel):
                yield name


@pytest.mark.slow
def test_the_jobs_launch_every_kernel():
    assert {name for index in JOBS for _, name, *_ in _recorded(index)} == set(_kernel_names())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [90, *exhaustive(80)])
@pytest.mark.parametrize("jobs", [JOBS[:2], JOBS[2:4], JOBS[4:]], ids=str)
def test_every_kernel_compiles_without_spills_or_float_atomics(architecture, jobs):
    compiled = compile_launches([each for index in jobs for each in _recorded(index)], architecture)
    assert [each for each in compiled if each["spilled_bytes"] or each["float_atomics"]] == []
    vectors = [each for each in compiled if each["constants"].get("VECTOR") == 4]
    wide = [each["wide_loads"] for each in vectors if each["constants"].get("ENCODING", 0) == 0]
    assert wide
    assert all(wide)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [90, *exhaustive(80)])
def test_partial_row_wise_adam_compiles_without_spills(architecture):
    with kernels("triton"), gpu_tiles(), recorded_launches() as launches:
        for dim, data_type, layout, fused in [
            (128, DataType.FP32, "table_wise", True),
            (250, DataType.BF16, cached("table_wise", 0.5), True),
            (512, DataType.FP16, "table_wise", False),
        ]:
            configs = [EmbeddingConfig(20, dim, "a", data_type, ["a"])]
            source = EmbeddingCollection(configs)
            model, optimizer = trainer(source, [layout], optim.PartialRowWiseAdam, fused)
            total(model(random_batch(configs, 3, 3, torch.Generator().manual_seed(0)))).backward()
            optimizer.step()
    compiled = compile_launches([e for e in launches if e[1] == "_apply_sums"], architecture)
    assert [(each["spilled_bytes"], each["float_atomics"]) for each in compiled] == [(0, 0)] * 3


def _launches_by_batch(pooled):
    config = EmbeddingBagConfig if pooled else EmbeddingConfig
    configs = [config(500, 16, name, feature_names=[name]) for name in "ab"]
    source, steps = (EmbeddingBagCollection if pooled else EmbeddingCollection)(configs), []
    with kernels("triton"):
        model, _ = trainer(source, ["row_wise"], optim.Adam, True, lr=0.1)
        for size, longest in [(7, 3), (1, 1), (0, 1), (16, 1), (700, 5)]:
            with recorded_launches() as launches:
                found = outputs(
                    model(random_batch(configs, size, longest, torch.Generator().manual_seed(size)))
                )
                sum(each.square().sum() for each in found.values()).backward()
            steps.append(launches)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [True, *exhaustive(False)])
def test_a_new_batch_size_or_length_compiles_nothing(pooled):
    first, *later = run(2, _launches_by_batch, pooled)[0]
    launches = [each for step in (first, *later) for each in step]
    for _, _, _, constants in launches:
        # The interpreter's tall tiles would take minutes to compile.
        constants |= {"ROWS": 16} if "ROWS" in constants else {}
    compiled = compile_launches(launches, 90)
    assert any(each["is_new"] for each in compiled[: len(first)])
    assert [each["kernel"] for each in compiled[len(first) :] if each["is_new"]] == []


def test_a_compiled_kernel_is_launched_directly_for_the_same_types_and_constants():
    from sharding.kernels.triton import launch, runs

    kernel = launch.Kernel(runs._count_runs.jit.fn)
    kernel.jit, ints, longs = mock.MagicMock(), torch.zeros(4, dtype=torch.int32), torch.arange(4)
    through_triton = kernel.jit.__getitem__.return_value
    directly = through_triton.return_value.__getitem__.return_value
    with (
        mock.patch.multiple(launch, IS_INTERPRETED=False, stream_handle=lambda _: 77),
        mock.patch.object(torch.cuda, "current_device", return_value=-1) as current_device,
    ):
        for keys, block in [(ints, 8), (longs, 8), (ints, 16), (ints, 8)]:
            kernel.launch(3, keys, 4, 5, ints, BLOCK=block)
        current_device.return_value = 1
        kernel.launch(3, ints, 4, 5, ints, BLOCK=8)
    assert through_triton.call_count == 4
    directly.assert_called_once_with(ints.data_ptr(), 4, 5, ints.data_ptr(), 8, stream=77)


# What makes the host wait for a GPU: methods that skip the dispatcher, and then operators.
_READING_METHODS = ("tolist", "numpy", "cpu")
_READING_OPERATORS = (
    "_local_scalar_dense",
    "nonzero",
    "unique",
    "masked_select",
    "equal",
    "coalesce",
)


@contextmanager
def counting():
    """Yield the counts of launches, of operators that are not views, and of reads of the device."""
    counts = Counter()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.overloadpacket.__name__
            is_masked = (
                name.startswith("index")
                and isinstance(args[1], list)
                and any(each is not None and each.dtype is torch.bool for each in args[1])
            )
            counts["reads"] += is_masked or any(each in name for each in _READING_OPERATORS)
            is_view = operator.is_view or name in ("lift_fresh", "detach")
            counts["operators"] += not is_view
            counts["launches"] += not is_view and "empty" not in name
            return operator(*args, **(kwargs or {}))

    def reading(name):
        real = getattr(torch.Tensor, name)

        def read(tensor, *args, **kwargs):
            counts["reads"] += 1
            return real(tensor, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, read)

    with ExitStack() as stack:
        launches = stack.enter_context(recorded_launches())
        for context in (*map(reading, _READING_METHODS), Operators()):
            stack.enter_context(context)
        yield counts
    counts["launches"] += len(launches)


def count_step(count, layout, kind, **options):
    """Return the counts of a step's forward and backward pass, with a new batch and new buffers."""
    names = [f"t{index}" for index in range(count)]
    if kind == "sequence":
        source = EmbeddingCollection([EmbeddingConfig(50, 8, name) for name in names])
    else:
        pooling = PoolingType.MEAN if kind == "mean" else PoolingType.SUM
        configs = [EmbeddingBagConfig(50, 8, name, pooling=pooling) for name in names]
        source = EmbeddingBagCollection(configs, kind == "weighted")
    ranks = world_size() // options.get("replicas", 1)
    spread = {name: table_wise(n % ranks) for n, name in enumerate(names)}
    # Few enough ids that the interpreter is quick, in the first table and in the last.
    lengths = torch.zeros(count, 2, dtype=torch.int32)
    lengths[0] = lengths[-1] = 2
    ids, sizes = torch.arange(8) * 7, lengths.sum(1).tolist()
    features = KeyedJaggedTensor(names, ids, torch.ones(8), lengths.flatten(), length_per_key=sizes)
    with kernels("triton"):
        optim.apply_optimizer_in_backward(optim.RowWiseAdagrad, source.parameters(), {})
        model = shard(source, spread if layout == "table_wise" else layout, **options)
    # A first step makes what the optimizer keeps, and the second is counted.
    for _ in range(1 + ("deferred_errors" in options)):
        with counting() as forward:
            result = model(features)
        found = (
            [each.values() for each in result.values()] if kind == "sequence" else [result.values()]
        )
        gradients = [torch.ones_like(each) for each in found]
        with counting() as backward:
            torch.autograd.backward(found, gradients)
    return forward, backward


def check_counts(layout, kind, most_launches, **options):
    few, many = (count_step(count, layout, kind, **options) for count in (26, 260))
    for forward, backward in (few, many):
        assert (forward["reads"], backward["reads"]) == (0 if options else 1, 0)
        assert forward["launches"] + backward["launches"] <= most_launches
        assert forward["operators"] + backward["operators"] <= 150
    assert many == few


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sum", "sequence"])
@pytest.mark.parametrize("options", [{}, {"deferred_errors": True}], ids=["checked", "deferred"])
def test_a_step_in_a_world_of_one_is_a_few_launches_whatever_the_tables(kind, options):
    check_counts("table_wise", kind, 40, **options)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("table_wise", "weighted"),
        pytest.param("row_wise", "mean", marks=pytest.mark.exhaustive),
        ("row_wise", "sequence"),
    ],
)
def test_a_step_on_two_ranks_is_a_few_launches_whatever_the_tables(rank, layout, kind):
    check_counts(layout, kind, 60)


@pytest.mark.slow
@on_ranks(4)
def test_replicas_add_two_waits_to_backward_and_no_launch_for_each_table(rank):
    # The first model on a context also allocates what all of them share.
    _, few, many = (count_step(count, "table_wise", "sum", replicas=2) for count in (4, 4, 40))
    assert [each["reads"] for each in many] == [1, 2]
    assert sum(each["launches"] for each in many) <= 100
    assert many == few
