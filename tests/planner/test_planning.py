"""The planner's front: what it takes, what it refuses, and that the runtime can run its plans."""

import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import planner
from planner import EmbeddingShardingPlanner, ParameterConstraints, PlannerError, Topology
from planner.cost.loads import Solution
from planner.planning import describe_problem
from planner.search.enumerator import build_pieces, enumerate_options
from planner.spec.constraints import SHARDING_TYPES
from planner.spec.placement import ModulePlan
from sharding import DistributedModelParallel, EmbeddingBagCollection, EmbeddingBagConfig, optim
from tests.support.models import ROOT, T, assert_equal, batch, collection
from tests.support.ranks import on_ranks
from tests.support.tables import table, tight_planner

TINY_AND_BIG = [table("tiny", 2, 2), table("big", 1000, 16)]
TABLE_WISE = ParameterConstraints(["table_wise"])


def test_the_table_that_does_not_fit_is_named_with_the_numbers_and_the_constraint():
    expected = (
        r"table 'big' .* needs 64,000 B on one rank, but the emptiest has 40,000 B free.*"
        r"constraint in the way is sharding_types=\['table_wise'\]. No number of ranks"
    )
    with pytest.raises(PlannerError, match=expected):
        tight_planner(40_000, 40_000, constraints={"big": TABLE_WISE}).plan(TINY_AND_BIG)


def test_without_the_constraint_it_fits_in_halves():
    shards = tight_planner(40_000, 40_000).plan(TINY_AND_BIG)[""]["big"].shards
    assert [4 * len(shard.rows) * len(shard.cols) for shard in shards] == [32_000, 32_000]


@pytest.mark.parametrize(
    ("constraints", "ranks"), [({}, 7), ({"big": ParameterConstraints(["column_wise"])}, 4)]
)
def test_the_error_says_how_many_ranks_would_fit(constraints, ranks):
    memory = 10_000 if ranks == 7 else 16_100
    with pytest.raises(PlannerError, match=rf"'big'.* would fit on {ranks} ranks"):
        tight_planner(memory, memory, constraints=constraints).plan(TINY_AND_BIG)
    assert tight_planner(*[memory] * ranks, constraints=constraints).plan(TINY_AND_BIG)
    with pytest.raises(PlannerError):
        tight_planner(*[memory] * (ranks - 1), constraints=constraints).plan(TINY_AND_BIG)


def test_the_constraint_on_another_table_is_named_where_it_is_the_cause():
    constraints = {"copied": ParameterConstraints(["data_parallel"])}
    tables = [table("copied", 1000, 16), table("free", 1500, 16)]
    with pytest.raises(PlannerError, match=r"in the way is .*data_parallel.* on table 'copied'"):
        tight_planner(100_000, 100_000, constraints=constraints).plan(tables)


def test_more_ranks_are_not_offered_to_a_table_pinned_to_a_small_one():
    with pytest.raises(PlannerError, match=r"1,000 B free.*ranks=\[0\]. No number of ranks"):
        tight_planner(1000, 10**6, constraints={"big": ParameterConstraints(ranks=[0])}).plan(
            TINY_AND_BIG
        )


def test_an_evaluated_plan_says_when_it_does_not_fit():
    plan = tight_planner(10**6, 10**6, constraints={"big": ParameterConstraints(ranks=[1])}).plan(
        TINY_AND_BIG
    )
    assert "over the capacity of ranks 1." in str(
        tight_planner(10**6, 40_000).evaluate(TINY_AND_BIG, plan)
    )


def test_a_dense_part_that_fills_the_ranks_is_named():
    model = nn.ModuleDict({"tables": collection(T=T), "head": nn.Linear(100, 100, bias=False)})
    with pytest.raises(
        PlannerError, match=r"dense parameters \(200,000 B\).* rank 1 has 150,000 B"
    ):
        tight_planner(10**6, 150_000).plan(model)
    served = tight_planner(10**6, 150_000, training=False).plan(model)
    assert served.estimate.dense_bytes == 40_000


@on_ranks(2, pytest.param(3, marks=pytest.mark.slow))
def test_a_planning_error_reaches_every_rank_and_so_does_a_plan(rank):
    ranks = dist.get_world_size()
    with pytest.raises(PlannerError, match=r"'big'.*64,000 B"):
        tight_planner(*[9000] * ranks).collective_plan(TINY_AND_BIG)
    plan = tight_planner(*[10**6 + rank] * ranks).collective_plan(TINY_AND_BIG)
    assert plan.estimate.capacity_bytes == (10**6,) * ranks


@on_ranks(2, pytest.param(4, marks=pytest.mark.slow))
def test_the_runtime_runs_every_option_that_the_planner_lists(rank):
    constraints = {"T": ParameterConstraints(SHARDING_TYPES, min_partition=1)}
    problem = describe_problem(EmbeddingShardingPlanner(constraints=constraints), collection(T=T))
    ranks, layouts = problem.topology.world_size, set()
    for placed in build_pieces(
        problem.model, enumerate_options(problem.model, np.array([0]), np.array([ranks]))
    ):
        placed = placed.on(list(range(ranks))[-len(placed.pieces) :])
        plans = tuple(problem.table_plans(Solution([placed], None)))
        plan = planner.ShardingPlan({"": ModulePlan(plans, ranks)})
        model = DistributedModelParallel(collection(T=T), plan=plan)
        assert_equal(model(batch(T=[[0, 7]]))["T"], [[9, 90]])
        layouts.add(plans[0].sharding_type)
    assert len(layouts) == (5 if ranks == 4 else 4)


def test_a_thousand_equal_tables_are_dealt_evenly_and_the_same_way_twice():
    configs = [EmbeddingBagConfig(10**6, 64, f"t{number}") for number in range(1000)]
    model = EmbeddingBagCollection(configs, device="meta")
    constraints = {config.name: TABLE_WISE for config in configs}
    chooser = EmbeddingShardingPlanner(Topology(8, "cpu"), constraints=constraints)
    plan = chooser.plan(model)
    owners = Counter(shard.rank for each in plan[""].values() for shard in each.shards)
    assert owners == dict.fromkeys(range(8), 125)
    assert chooser.plan(model).to_json() == plan.to_json()
    assert all(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize(("name", "size"), [("SGD", 64_000), ("RowWiseAdagrad", 68_000)])
def test_the_memory_planned_is_the_memory_held(name, size):
    module = collection(T=torch.zeros(1000, 16))
    plan = tight_planner(100_000, optimizer=getattr(optim, name)).plan(module)
    model = DistributedModelParallel(module, plan=plan)
    optimizer = getattr(optim, name)(model.parameters())
    model(batch(T=[[3]])).values().sum().backward()
    optimizer.step()
    state = [v for own in optimizer.state.values() for v in own.values() if torch.is_tensor(v)]
    assert plan.estimate.memory_bytes == (size,)
    assert sum(tensor.nbytes for tensor in [*model.parameters(), *state]) == size


def test_optimizer_state_that_would_not_fit_is_refused():
    with pytest.raises(PlannerError, match=r"Adam state\) needs 192,000 B .* 100,000 B free"):
        tight_planner(100_000, optimizer="Adam").plan(collection(T=torch.zeros(1000, 16)))


def test_namesakes_are_told_apart_by_their_paths():
    model = nn.ModuleDict({"a": collection(T=T), "b": collection(False, T=T)})
    constraints = {"T": ParameterConstraints(ranks=[1]), "b.T": ParameterConstraints(ranks=[2])}
    plan = EmbeddingShardingPlanner(Topology(3, "cpu"), constraints=constraints).plan(model)
    assert [list(plan[path]["T"].pieces()) for path in "ab"] == [[1], [2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"constraints": {"bigg": TABLE_WISE}},
            "'bigg', which the model lacks; did you mean 'big'",
        ),
        ({"constraints": {"big": ["table_wise"]}}, "must be a planner.ParameterConstraints"),
        (
            {"constraints": {"big": ParameterConstraints(ranks=[2])}},
            "rank 2, but the ranks are 0 to 1",
        ),
        (
            {"constraints": {"big": ParameterConstraints(pooling_factors=[1, 2])}},
            "1 features but 2",
        ),
        ({"constraints": {"big": ParameterConstraints(["data_parallel"], ranks=[0])}}, "pinned to"),
        ({"optimizer": "Adan"}, "did you mean 'Adam'"),
        ({"profile": "a100"}, "is for cuda, but the topology is for cpu"),
        ({"profile": "v100"}, "cannot read profile 'v100'"),
        ({"reserve": 1}, "reserve is a share"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"topology": Topology(10**6, "cpu")}, "past the limit of 8,192"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(PlannerError, match=re.escape(message)):
        EmbeddingShardingPlanner(**{"topology": Topology(2, "cpu")} | options).plan(TINY_AND_BIG)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ParameterConstraints("row_wise"), "must be a list"),
        (lambda: ParameterConstraints(["rowwise"]), "did you mean 'row_wise'"),
        (lambda: ParameterConstraints(pooling_factors=[float("nan")]), "must be finite"),
        (lambda: Topology(2, "cuda", [1, 2, 3]), "3 memory sizes were given for 2 ranks"),
        (lambda: Topology(2, "cuda", "80GiB"), "must be a number of bytes"),
        (lambda: Topology(6, "cpu", local_world_size=4), "do not fill hosts of 4"),
        (lambda: EmbeddingShardingPlanner().plan("tables.json"), "read_tables, got str"),
    ],
)
def test_a_bad_value_is_named(build, message):
    with pytest.raises(PlannerError, match=re.escape(message)):
        build()


def test_the_planner_does_not_import_torch():
    code = (
        "import sys, planner.__main__; print({'torch', 'scipy', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
