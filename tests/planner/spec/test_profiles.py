"""Profiles say where their constants came from, and survive being stored."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from planner import EmbeddingShardingPlanner, PlannerError, Profile, ShardingPlan, Topology
from tests.support.fuzzing import damaged_bytes, damaged_json, fuzz
from tests.support.tables import table

STORED = Path(__file__).parents[1] / "stored" / "profile-1.json"


@pytest.mark.parametrize("name", ["cpu", "a100", "H100"])
def test_a_profile_survives_a_file(name, tmp_path):
    (tmp_path / "profile.json").write_text(Profile.load(name).to_json())
    assert Profile.load(tmp_path / "profile.json") == Profile.load(name)


def test_no_gpu_constant_claims_to_be_measured():
    for name in ("a100", "h100"):
        assert set(Profile.load(name).sources.values()) == {"derived", "data sheet", "assumed"}
    assert re.search(r"port_byte_s .* measured\n", str(Profile.load("cpu")))
    assert re.search(r"link_byte_s .* assumed", str(Profile.load("cpu")))


def test_a_profile_stored_in_version_1_opens():
    profile = Profile.load(STORED)
    assert (profile.compute_device, profile.link_byte_s) == ("cuda", 5e-12)
    assert profile.sources["port_byte_s"] == "data sheet"
    # It had one price for all of a rank's bytes, and launches within `call_s`.
    assert (profile.network_byte_s, profile.launch_s) == (profile.port_byte_s, 0)


def test_a_profile_stored_in_version_2_opens():
    profile = Profile.load(STORED.with_name("profile-2.json"))
    assert (profile.network_byte_s, profile.launch_s, profile.wait_s) == (4e-11, 2e-5, 5e-5)
    assert "H200" in profile.origin


def test_a_plan_says_what_its_profile_did_not_measure():
    def text(profile, host_size):
        topology = Topology(4, "cpu", local_world_size=host_size)
        plan = EmbeddingShardingPlanner(topology, profile=profile).plan([table("a", 100, 4)])
        return str(ShardingPlan.from_json(plan.to_json()))

    own = replace(Profile.load("cpu"), name="calibrated")
    assert re.search(
        "'cpu' was not measured on your machines.* sharding.calibration", text("cpu", 4)
    )
    assert "sharding.calibration" not in text(own, 4)
    assert "did not measure the network between hosts" in text(own, 2)
    assert "sharding.calibration" not in text(replace(own, sources={"link_byte_s": "measured"}), 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 7', "format version 7"),
        (": 5e-12", ": -1", "link_byte_s must be a finite number"),
        (": 5e-12", ": NaN", "link_byte_s must be a finite number"),
        (": 5e-12", ': "fast"', "link_byte_s must be a finite number"),
        (": 5e-12", ": 1e308", "link_byte_s must be a finite number from 0 to 1000000"),
        pytest.param(": 5e-12", ": " + "9" * 400, "link_byte_s must be a finite", id="long"),
        pytest.param(": 5e-12", ":" + " " * 2**20 + "0", "limit of 1.0 MiB", id="too large"),
        ('"duplex"', '"duplx"', "the field 'duplex' is missing"),
        ('"data sheet"', '"hearsay"', "got 'hearsay'"),
    ],
)
def test_a_damaged_profile_is_named(old, new, message, tmp_path):
    (tmp_path / "mine.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(PlannerError, match=r"mine.json: .*" + re.escape(message)):
        Profile.load(tmp_path / "mine.json")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_file_gives_a_usable_profile_or_a_planner_error(request, tmp_path):
    def check(content):
        (path := tmp_path / "profile.json").write_bytes(content)
        try:
            profile = Profile.load(path)
        except PlannerError as error:
            assert str(path) in str(error)
            return
        assert str(Profile.from_json(profile.to_json())) == str(profile)
        plan = EmbeddingShardingPlanner(Topology(1, "cuda"), profile=profile).plan(tables)
        assert ShardingPlan.from_json(plan.to_json()).estimate == plan.estimate

    tables = [table("a", 100, 8)]
    fuzz(request, damaged_json(STORED.read_bytes()) | damaged_bytes(STORED.read_bytes()), check)


def test_a_changed_constant_is_checked_too():
    with pytest.raises(PlannerError, match="duplex must be a finite number from 0 to 1"):
        replace(Profile.load("cpu"), duplex=2)
