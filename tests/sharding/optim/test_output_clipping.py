"""FBGEMM's `gradient_clipping` clamps the gradient of each output of a fused table."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import sharding
from benchmarks.sides import copy_into_torchrec
from sharding import DistributedModelParallel, EmbeddingBagCollectionSharder, full_state_dict, optim
from sharding.dense import shard_dense
from tests.sharding.test_parity import KINDS, configs_for
from tests.sharding.test_torchrec_parity import build, step
from tests.support.models import (
    T,
    U,
    assert_equal,
    batch,
    cached,
    collection,
    outputs,
    shard,
    tables,
    trainer,
)
from tests.support.options import crossed, slow
from tests.support.parity import Scenario, check_parity
from tests.support.peer import CPU, needs_torchrec
from tests.support.ranks import on_ranks

CLIPS = {"lr": 1, "gradient_clipping": True}
FORMS = pytest.mark.parametrize(
    "wrap", [lambda m: m, DistributedModelParallel], ids=["bare", "wrapped"]
)


def clipped(module, **options):
    optim.apply_optimizer_in_backward(optim.SGD, module.parameters(), CLIPS | options)
    return module


@FORMS
@pytest.mark.parametrize("pooled", [True, False])
def test_each_table_has_its_own_bound_which_applies_before_repeats_are_summed(wrap, pooled):
    module = collection(pooled, T=T, U=U, V=T, W=T)
    for weight, options in zip(
        module.parameters(),
        [
            CLIPS,
            CLIPS | {"max_gradient": 4, "gradient_clipping": False},
            CLIPS | {"max_gradient": 2},
        ],
        strict=False,
    ):
        optim.apply_optimizer_in_backward(optim.SGD, [weight], options)
    model = wrap(module)
    found = outputs(model(batch(**dict.fromkeys("TUVW", ((0,), (0,))))))
    sum(each[:, 0].sum() / 2 - 8 * each[:, 1].sum() for each in found.values()).backward()
    moved = {name: (T if name != "U" else U)[0, :2] - t[0, :2] for name, t in tables(model).items()}
    assert_equal(torch.stack(list(moved.values())), [[1, -2], [1, -16], [1, -4], [0, 0]])
    assert_equal(list(model.parameters())[3].grad.to_dense()[0], [1, -16])


@FORMS
def test_the_bound_applies_before_the_weights_of_ids_and_to_their_gradient(wrap):
    model, weight = (
        wrap(clipped(collection(T=T, weighted=True))),
        torch.tensor([3.0], requires_grad=True),
    )
    model(batch(weight, T=[[0]]))["T"].backward(torch.tensor([[0.5, 100]]))
    assert_equal(T[0] - tables(model)["T"][0], [1.5, 3])
    assert_equal(weight.grad, [10.5])


@FORMS
def test_an_output_may_be_hooked_and_changed_in_place_and_the_gradient_is_left_alone(wrap):
    model = wrap(clipped(collection(T=T, U=U)))
    values, gradient = model(batch(T=[[0]], U=[[0]])).values(), torch.full((1, 5), 0.125)
    values.register_hook(lambda each: each * 8)
    values.mul_(2).backward(gradient)
    assert_equal(T[0] - tables(model)["T"][0], [1, 1])
    assert_equal(gradient, [[0.125] * 5])


def test_an_output_that_is_waited_for_with_gradients_off_still_trains():
    sharded = DistributedModelParallel(clipped(collection(T=T))).module
    waiting = sharded.output_dist(sharded.lookup(sharded.input_dist(batch(T=[[0]])).wait()))
    with torch.no_grad():
        result = waiting.wait()
    (result.values().sum() * 8).backward()
    assert_equal(tables(sharded)["T"][0], [0, 9])


def test_an_output_gets_no_extra_node_unless_its_table_clips():
    plain, off = collection(T=T), clipped(collection(T=T), gradient_clipping=False)
    for wrap in (lambda module: module, DistributedModelParallel):
        nodes = [type(wrap(each)(batch(T=[[0]])).values().grad_fn) for each in (plain, off)]
        assert nodes[0] == nodes[1]


@crossed(together=1, kind_and_route=KINDS, world_size=(2, 3), accumulates=(False, True))
@on_ranks()
def test_every_layout_and_route_matches_one_process(rank, kind_and_route, accumulates):
    layouts = {"a": "interleaved", "b": "data_parallel", "c": "table_wise"}
    layouts["d"], (kind, route) = cached("row_wise", 0.1, kind_and_route[1]), kind_and_route
    # The gradients of the mean loss are multiples of 12, up to 36.
    options = CLIPS | {"max_gradient": 24}
    scenario = Scenario(configs_for(kind), layouts, route, kind == "weighted", "SGD", options, True)
    scenario.sizes, scenario.accumulates = [[(5, 3, 0), (2, 6, 1)]], accumulates
    scenario.weights_train = True
    check_parity(scenario)


def under_torchrec(kind, layout, fused_params):
    import torchrec
    from torchrec.distributed import embedding, embeddingbag, sharding_plan, types

    model, ranks = build(torchrec, kind), dist.get_world_size()
    where = {"rank": 0} if layout == "table_wise" else {}
    placed = dict.fromkeys("ab", getattr(sharding_plan, layout)(**where, compute_kernel="fused"))
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, placed, None, ranks, ranks, "cpu"
    )
    sharders = [
        embedding.EmbeddingCollectionSharder(fused_params=fused_params),
        embeddingbag.EmbeddingBagCollectionSharder(fused_params=fused_params),
    ]
    return torchrec.distributed.DistributedModelParallel(
        model, None, CPU, types.ShardingPlan({"sparse": plan}), sharders
    ), sharders


@needs_torchrec
@pytest.mark.slow_after_first
@on_ranks(2, *slow(1))
@pytest.mark.parametrize(
    ("kind", "layout", "divides"),
    [
        ("sequence", "row_wise", True),
        ("weighted", "row_wise", True),
        # Row-wise, TorchRec divides by the bag's length before it clamps.
        ("mean", "table_wise", True),
        ("sum", "table_wise", False),
    ],
)
def test_the_results_are_torchrecs(rank, kind, layout, divides):
    import torchrec
    from torchrec.distributed.comm_ops import set_gradient_division

    # Each rank's gradients are 72, 144 and 216.
    params = {"learning_rate": 2**-9, "gradient_clipping": True, "max_gradient": 96.0}
    theirs, sharders = under_torchrec(kind, layout, params)
    ours = shard(build(sharding, kind), "column_wise", sharders=sharders)
    copy_into_torchrec(full_state_dict(ours), theirs)
    set_gradient_division(divides)
    try:
        for seed in range(rank, 6, 2):
            assert_close(step(sharding, ours, kind, seed), step(torchrec, theirs, kind, seed))
    finally:
        set_gradient_division(True)


@on_ranks(2)
def test_ranks_that_differ_in_the_bound_or_share_a_batch_are_refused(rank):
    with pytest.raises(ValueError, match=r"max_gradient of table 'T' .* 1\.0 on rank 0 but 2\.0"):
        DistributedModelParallel(clipped(collection(T=T), max_gradient=1 + rank))
    model, _ = trainer(collection(T=T), ["row_wise"], optim.SGD, True, **CLIPS)
    with pytest.raises(
        ValueError, match="'T' has gradient_clipping, but the 2 ranks along 'model'"
    ):
        shard_dense(model, {"model": 2})
    assert shard_dense(model, {"data": 2}).batch_ranks == 2


def test_a_tables_own_options_override_a_sharders():
    module = collection(T=T, U=T)
    own = {"gradient_clipping": True, "max_gradient": 2}
    optim.apply_optimizer_in_backward(optim.SGD, module.embedding_bags["U"].parameters(), own)
    model = DistributedModelParallel(module, sharders=[EmbeddingBagCollectionSharder(CLIPS)])
    (model(batch(T=[[0]], U=[[0]])).values().sum() * 8).backward()
    assert_equal(torch.stack([T[0] - each[0] for each in tables(model).values()]), [[1, 1], [2, 2]])
