"""Train a sharded collection beside the plain oracle, and compare them at every step."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.testing import assert_close

from sharding import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, optim
from sharding.tables.dynamic.store import dynamic_store
from sharding.tables.info import table_info
from sharding.tables.virtual_tensor import plain as plain_tensor
from tests.support.models import assert_equal, kernels, outputs, shard, tables, world_size
from tests.support.plain import PlainTables
from tests.support.ranks import unshared


@dataclass
class Scenario:
    configs: list
    layouts: object
    route: str = "rows"
    weighted: bool = False
    optimizer: str = "SGD"
    options: dict = field(default_factory=lambda: {"lr": 0.5})
    fused: bool = False
    kernels: str = "auto"
    frozen: tuple = ()
    # For each step, each call's batch size on each rank.
    sizes: tuple = (((5, 3, 0, 4),), ((2, 6, 1, 3),), ((4, 0, 2, 1),))
    longest_bag: int = 4
    weights_train: bool = False
    accumulates: bool = False
    seed: int = 0
    device: str = "cpu"
    shares_memory: bool = True
    replicas: int = 1


def random_batch(configs, size, longest_bag, generator):
    """Return ragged bags with repeats, under keys in a random order, and one unused key."""
    bounds = {"unused": 2**30}
    for config in configs:
        # A dynamic table gets more ids than it has room for, if it is small.
        bound = min(3 * config.num_embeddings, 60) if config.dynamic else config.num_embeddings
        for name in config.feature_names:
            bounds[name] = min(bounds.get(name, bound), bound)
    keys = [list(bounds)[index] for index in torch.randperm(len(bounds), generator=generator)]
    lengths = torch.randint(longest_bag + 1, (len(keys), size), generator=generator)
    if longest_bag == 1 and size % 2:
        lengths.fill_(1)
    counts = zip(keys, lengths.sum(1).tolist(), strict=True)
    values = torch.cat([torch.randint(bounds[key], (n,), generator=generator) for key, n in counts])
    weights = torch.randint(-4, 5, values.shape, generator=generator) / 2
    dtype = torch.int32 if size % 3 else torch.int64
    return KeyedJaggedTensor(keys, values.to(dtype), weights, lengths.flatten().to(dtype))


def build_collection(configs, weighted):
    if hasattr(configs[0], "pooling"):
        return EmbeddingBagCollection(configs, weighted)
    return EmbeddingCollection(configs)


def check_parity(scenario):
    with kernels(scenario.kernels):
        _check_parity(scenario)


def _check_parity(s):
    rank, ranks = dist.get_rank() if dist.is_initialized() else 0, world_size()
    generator = torch.Generator().manual_seed(s.seed)
    torch.manual_seed(s.seed)
    module = build_collection(s.configs, s.weighted)
    plain = PlainTables(s.configs, tables(module), s.weighted, s.optimizer, **s.options)
    for config, weight in zip(s.configs, module.parameters(), strict=True):
        for each in (weight, plain.weights[config.name]):
            each.requires_grad_(config.name not in s.frozen)
    kind = getattr(optim, s.optimizer)
    if s.fused:
        optim.apply_optimizer_in_backward(kind, module.parameters(), s.options)
    model = module
    if s.layouts is not None:
        with nullcontext({}) if s.shares_memory else unshared() as options:
            model = shard(module, s.layouts, s.route, s.replicas, device=s.device, **options)
    optimizer = (
        getattr(model, "fused_optimizer", None)
        if s.fused
        else kind(model.parameters(), **s.options)
    )

    for step in s.sizes:
        losses = []
        for index, sizes in enumerate(step):
            batches = [random_batch(s.configs, n, s.longest_bag, generator) for n in sizes[:ranks]]
            waits = s.accumulates and index + 1 < len(step)
            with model.no_sync() if waits else torch.enable_grad():
                losses.append(_call(s, model, plain, batches, rank, generator))
                if s.accumulates:
                    _backward([losses.pop()])
        _backward(losses)
        before = {name: weight.detach().clone() for name, weight in plain.weights.items()}
        plain.step()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        _compare_and_align(s, model, optimizer, plain, before)


def _call(s, model, plain, batches, rank, generator):
    """Compare one call's outputs, run the oracle's backward, and return what our own needs."""
    ours = batches[rank]
    before = ours.values().clone()
    # Only some ranks' weights need a gradient, so that their calls take different routes.
    trains = s.weighted and s.weights_train and rank % 2 == 0
    weights = ours.weights().clone().requires_grad_(trains)
    given = KeyedJaggedTensor(ours.keys(), ours.values(), weights, ours.lengths())
    actual = {key: value.cpu() for key, value in outputs(model(given)).items()}
    assert_equal(ours.values(), before)
    ours.weights().requires_grad_(trains)
    loss = None
    for owner, each in enumerate(batches):
        expected = plain(each)
        # Multiples of the world size and of every bag length keep all gradients exact.
        factors = {
            key: torch.randint(-3, 4, value.shape, generator=generator) * 12.0 * len(batches)
            for key, value in expected.items()
        }
        if owner == rank:
            assert list(actual) == list(expected)
            if hasattr(s.configs[0], "pooling"):
                assert_close(actual, expected, rtol=1e-5, atol=rounding(plain.weights.values()))
            else:
                assert_equal(actual, expected)
            loss = sum((actual[key] * factors[key]).sum() for key in actual)
        their_loss = sum((expected[key] * factors[key]).sum() for key in expected) / len(batches)
        if their_loss.requires_grad:
            their_loss.backward()
    expected = ours.weights().grad if trains else None
    return loss, weights, None if expected is None else expected * len(batches), plain


def _backward(calls):
    losses = [loss for loss, *_ in calls if loss.requires_grad]
    if losses:
        sum(losses).backward()
    for _, weights, expected, plain in calls:
        if expected is not None:
            scale = 150 * max(weight.shape[1] for weight in plain.weights.values())
            assert_close(
                weights.grad, expected, rtol=1e-5, atol=scale * rounding(plain.weights.values())
            )


def rounding(tensors):
    """Return the error of a few FP32 sums of these numbers, which may cancel to nearly nothing."""
    return 4e-6 * max(float(tensor.detach().abs().max()) for tensor in tensors)


def _compare_and_align(s, model, optimizer, plain, before):
    """Compare rows and state, then give the oracle our rows, so that rounding cannot build up."""
    whole = tables(model)
    for config, weight in zip(s.configs, model.parameters(), strict=True):
        theirs = plain.weights[config.name]
        # A step can cancel a table's only weight, and its error is then that of the old value.
        error = rounding([before[config.name], theirs])
        assert_close(whole[config.name], theirs.detach(), rtol=1e-5, atol=error)
        theirs.data.copy_(whole[config.name])
        placement, expected = table_info(weight).placement, plain.optimizer.state.get(theirs, {})
        if placement:
            assert_copies_equal(weight, optimizer)
        if optimizer is None or config.name in s.frozen:
            continue
        rows = list(placement.piece.rows) if placement else slice(None)
        columns = placement.piece.columns if placement else slice(None)
        for name, value in expected.items():
            actual = optimizer.state[weight][name]
            if name == "step":
                assert actual == int(value)
            elif name != "momentum_buffer":
                local = value[rows] if value.dim() == 1 else value[rows][:, columns]
                assert_close(actual.cpu(), local, rtol=1e-5, atol=rounding([value]))


def assert_copies_equal(weight, optimizer=None):
    """Compare, bit for bit, the weight and state on all ranks that hold one piece. Collective."""
    placement, state = (
        table_info(weight).placement,
        optimizer.state.get(weight, {}) if optimizer else {},
    )
    if not placement.replicated and placement.groups.count == 1:
        return
    own = {name: value for name, value in state.items() if getattr(value, "ndim", 0)}
    if store := dynamic_store(weight):
        own |= {"ids": store.ids, "stamps": store.stamps}
    own = {
        name: plain_tensor(value.detach()[:]).cpu() for name, value in (own | {"": weight}).items()
    }
    copies = placement.context.gather(own, "the test")
    assert_equal(own, copies[0 if placement.replicated else placement.groups.copies[0]])
