"""Plans for replica groups, and the choice of their number."""

from dataclasses import replace

import pytest

from planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    PlannerError,
    Profile,
    ShardingPlan,
    Topology,
)
from planner.__main__ import main
from tests.support.tables import table

SLOW_LINK = replace(Profile.load("cpu"), link_byte_s=8e-9)
SMALL = [table(f"t{n}", 2_000, 64, [4]) for n in range(16)]
LONG_BAGS = [table(f"t{n}", 10**6, 64, [60]) for n in range(8)]


def planner(replicas, memory=2**33, **options):
    topology = Topology(4, "cpu", ddr_cap=memory, local_world_size=2)
    return EmbeddingShardingPlanner(topology, 2048, profile=SLOW_LINK, replicas=replicas, **options)


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_each_group_holds_every_table_once_and_the_estimate_has_every_rank(replicas):
    plan = planner(replicas).plan(LONG_BAGS)
    plan.check_covers(LONG_BAGS, 4)
    assert (plan.replicas, plan[""].world_size) == (replicas, 4 // replicas)
    assert sum(plan.estimate.weight_bytes) == replicas * 8 * 10**6 * 256
    assert plan.estimate.lower_bound_seconds <= plan.estimate.step_seconds
    again = planner(1).evaluate(LONG_BAGS, loaded := ShardingPlan.from_json(plan.to_json()))
    assert (loaded.replicas, loaded.estimate) == (replicas, plan.estimate)
    assert again.estimate.step_seconds == pytest.approx(plan.estimate.step_seconds)


@pytest.mark.parametrize(("tables", "best"), [(SMALL, 2), (LONG_BAGS, 1)])
def test_auto_is_the_fastest_arrangement(tables, best):
    steps = {n: planner(n).plan(tables).estimate.step_seconds for n in (1, 2, 4)}
    assert planner("auto").plan(tables).replicas == min(steps, key=steps.get) == best


def test_auto_takes_as_many_replicas_as_fit_for_serving():
    found = [planner("auto", n * 2**28, training=False).plan(LONG_BAGS) for n in (3, 6)]
    assert [plan.replicas for plan in found] == [1, 2]


def test_auto_copies_no_pinned_or_cached_table():
    for limits in (ParameterConstraints(ranks=[0]), ParameterConstraints(cache_ratio=0.5)):
        assert planner("auto", constraints={"t0": limits}).plan(SMALL).replicas == 1
    assert planner("auto", runtime="torchrec").plan(SMALL).replicas == 1


def test_a_rank_gets_no_more_than_the_smallest_of_its_copies_can_hold():
    plan = planner(2, [2**33, 2**33, 2**33, 2**28]).plan(LONG_BAGS)
    assert plan.estimate.memory_bytes[3] <= 0.85 * 2**28


@pytest.mark.parametrize(
    ("replicas", "options", "message"),
    [
        (3, {}, r"4 ranks do not form 3 equal replica groups; replicas must be one of \[1, 2, 4\]"),
        (0, {}, "replicas must be"),
        ("many", {}, "a number of groups or 'auto', got 'many'"),
        (2, {"runtime": "torchrec"}, "TorchRec's replica groups average weights"),
        (4, {"memory": 2**30}, "each of 4 replica groups must hold all tables on its 1 ranks"),
        (
            2,
            {"constraints": {"t0": ParameterConstraints(ranks=[2])}},
            "pinned to rank 2, but the ranks of each of 2 replica groups are 0 to 1",
        ),
    ],
)
def test_what_cannot_be_arranged_is_named(replicas, options, message):
    with pytest.raises(PlannerError, match=message):
        planner(replicas, **options).plan(LONG_BAGS)


def test_the_command_prints_and_draws_one_group(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("name,rows,dim\nT,800,16\n")
    given = [f"{tmp_path}/t.csv", "--world-size=16", "--memory=1GiB", "--replicas", "8"]
    main([*given, f"--plot={tmp_path}/plan.svg"])
    text = capsys.readouterr().out
    assert "8 replica groups of 2 ranks each hold all tables" in text
    assert [line.split()[0] for line in text.split("\n\n")[2].splitlines()] == ["rank", "0", "1"]
    assert "replicas" in (tmp_path / "plan.svg").read_text()
