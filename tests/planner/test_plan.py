"""Plans as JSON, as text and as a picture."""

import json
import pickle
import re
from pathlib import Path

import pytest

from planner import EmbeddingShardingPlanner, PlannerError, Shard, ShardingPlan, Topology
from tests.support.fuzzing import damaged_bytes, damaged_json, fuzz
from tests.support.models import ROOT, T, collection, plan_for
from tests.support.tables import table

STORED = Path(__file__).with_name("stored") / "plan-1.json"


@pytest.fixture(scope="module")
def plan():
    tables = [table("huge", 10**8, 64, [20]), table("tag", 50, 16), table("$x_1$", 9, 4, path="b")]
    return EmbeddingShardingPlanner(Topology(2, "cpu", ddr_cap=20 * 2**30), 256).plan(tables)


def test_a_plan_survives_json_whole(plan):
    for original in (plan, plan_for(collection(T=T), "interleaved")):
        for text in (
            original.to_json(),
            "\ufeff" + original.to_json(),
            original.to_json().encode(),
        ):
            loaded = ShardingPlan.from_json(text)
            assert (loaded, loaded.estimate) == (original, original.estimate)
            assert (loaded.to_json(), str(loaded)) == (original.to_json(), str(original))


def test_a_plan_stored_in_version_1_opens():
    loaded = ShardingPlan.from_json(STORED.read_text())
    assert loaded["sparse"]["item"].shards == (
        Shard(0, range(500), range(16)),
        Shard(1, range(500, 1000), range(16)),
    )
    assert (loaded.optimizer, loaded.batch_size) == ("Adam", 64)
    assert loaded.estimate.state_bytes == (64_000, 64_000)


def test_a_plan_stored_in_version_3_opens():
    loaded = ShardingPlan.from_json(STORED.with_name("plan-3.json").read_text())
    assert (loaded.replicas, loaded["sparse"].world_size) == (2, 2)
    assert loaded["sparse"]["item"].sharding_type == "row_wise"
    assert loaded.estimate.weight_bytes == (32_000,) * 4


def test_what_release_0_1_0_pickled_opens():
    tables, planner, plan = pickle.loads(STORED.with_name("pickled-0.1.0.pkl").read_bytes())
    assert tables == [table("item", 1000, 16)]
    assert plan[""]["item"].sharding_type == "row_wise"
    assert planner.evaluate(tables, plan).estimate.weight_bytes == plan.estimate.weight_bytes
    assert (planner.plan(tables).replicas, plan.estimate.caveat) == (1, "")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"version": 1',
            '"version": 4',
            "format version 4, and this release reads up to version 3",
        ),
        ("shardwise plan", "shardwise profile", "is 'shardwise profile', not 'shardwise plan'"),
        ('"replicas": 1', '"replicas": 2', "the estimate has 2 entries for 4 ranks"),
        ("[500, 1000]", "[501, 1000]", "gap: no rank holds rows [500, 501)"),
        ("[500, 1000]", "[500]", "not a plan written by to_json()"),
        ('"reserve": 0.0', '"reserve": NaN', "the estimate holds nan"),
        ('"route"', '"way"', "the field 'route' is missing"),
        ("[64000, 64000]", "[64000]", "1 entries for 2 ranks"),
        ("}}}}", "", "not a plan written by to_json()"),
        ("[64000, 64000]", "[64000, 1e308]", "the estimate holds a size of 1e+308 bytes"),
        ('"stage_seconds"', '"stage_seconds": {}, "other"', "the estimate has no stages"),
        ("[1000, 16]", "[1000.0, 16]", "the rows of table 'item' must be an integer"),
        ("1000", str(2**64), "the rows of table 'item' is past the limit"),
        ('"world_size": 2', '"world_size": 2147483648', "past the limit of 1,048,576"),
        pytest.param('"Adam"', "[" * 256 + "]" * 256, "nested more than 256 deep", id="deep"),
        pytest.param('"Adam"', "[" * 10**5, "nested more than 256 deep", id="very deep"),
    ],
)
def test_a_damaged_plan_is_refused(old, new, message):
    text = json.dumps(json.loads(STORED.read_text()))
    with pytest.raises(PlannerError, match=re.escape(message)):
        ShardingPlan.from_json(text.replace(old, new))


def test_a_reason_that_is_not_text_still_prints():
    document = json.loads(STORED.read_text())
    document["estimate"]["reasons"]["sparse"]["item"] = 12345
    assert "500 x 16       12345" in str(ShardingPlan.from_json(json.dumps(document)))


def test_a_plan_past_the_limit_of_size_is_refused(monkeypatch):
    monkeypatch.setattr("planner.plan._MAX_BYTES", 1000)
    with pytest.raises(PlannerError, match="larger than the limit of 1,000 B for a plan"):
        ShardingPlan.from_json(STORED.read_bytes())


def test_any_text_gives_a_usable_plan_or_a_planner_error(request):
    def check(content):
        try:
            loaded = ShardingPlan.from_json(content)
        except PlannerError:
            return
        again = ShardingPlan.from_json(loaded.to_json())
        assert (again, again.estimate, str(again)) == (loaded, loaded.estimate, str(loaded))

    files = [STORED.read_bytes(), (ROOT / "tests/released/stored/plan-2.json").read_bytes()]
    files.append(STORED.with_name("plan-3.json").read_bytes())
    files += [plan_for(collection(T=T), n).to_json().encode() for n in ("interleaved", "row_wise")]
    fuzz(request, damaged_json(*files) | damaged_bytes(*files), check)


def test_the_text_gives_each_layout_its_reason_and_each_rank_its_memory_and_time(plan):
    text = str(plan)
    assert re.search(r"huge +100,000,000 x 64 +row_wise +bags +0-1 .* 24.2 GiB fits no rank", text)
    assert re.search(r"a rank exchanges .* as rows, .* as bags", text)
    assert len(re.findall(r"\n[01] .* 17.0 GiB +[\d.]+ ms", text)) == 2
    assert re.search(r"[\d.]+% above the lower bound of [\d.]+ ms", text)
    assert "256 samples a rank, RowWiseAdagrad, profile 'cpu'" in text


@pytest.mark.slow
def test_the_plot_shows_the_same(plan, tmp_path):
    plan.plot(tmp_path / "plan.svg")
    drawn = (tmp_path / "plan.svg").read_text()
    for words in ("huge", "row_wise", "fits no rank", "memory, GiB", "work a step", "lower bound"):
        assert words in drawn
    plan_for(collection(T=T), "row_wise").plot(tmp_path / "by hand.png")
    assert (tmp_path / "by hand.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(PlannerError, match="end it in one of"):
        plan.plot(tmp_path / "plan.txt")
