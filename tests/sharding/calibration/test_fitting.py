"""Calibration. How well it predicts real time is a benchmark; here the timings are made up."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from planner import Profile, Topology
from sharding.calibration import calibrate
from sharding.calibration.fitting import fit_profile, predict_seconds
from sharding.calibration.probes import build_probes
from tests.support.models import torchrun
from tests.support.ranks import on_ranks


@pytest.mark.slow
@on_ranks(2)
def test_the_fit_finds_the_constants_that_made_the_timings(rank):
    probes = list(build_probes(Topology(2, "cpu"), torch.device("cpu"), None, 0.1))
    if rank:
        return  # Building the probes takes all ranks, and fitting only the first.
    start = replace(Profile.load("cpu"), sources={})
    changed = {name: 4 * getattr(start, name) for name in ("gradient_s", "split_id_s")}
    # As on a host whose ranks cannot share memory.
    changed["port_byte_s"] = 4 * start.network_byte_s
    seconds = predict_seconds(probes, replace(start, **changed))
    fitted = fit_profile(probes, seconds, start)
    np.testing.assert_allclose(predict_seconds(probes, fitted), seconds, rtol=0.03)
    for name, value in changed.items():
        assert (getattr(fitted, name), fitted.sources[name]) == (
            pytest.approx(value, 0.1),
            "measured",
        )
    assert fitted.sources["link_byte_s"] == "assumed"


@pytest.mark.slow
@on_ranks(1, pytest.param(4, marks=pytest.mark.exhaustive))
def test_every_rank_gets_one_profile_with_the_exchanges_and_links_that_there_are(rank):
    state, profiles = torch.get_rng_state(), [None] * dist.get_world_size()
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
        dist.all_gather_object(profiles, profile := calibrate(rounds=1, scale=0.01))
    assert profiles == [profile] * len(profiles)
    is_new = profile.link_byte_s != Profile.load("cpu").link_byte_s
    assert is_new == (profile.sources["link_byte_s"] == "measured") == (len(profiles) == 4)
    assert profile.sources["exchange_s"] == ("measured" if len(profiles) > 1 else "assumed")
    assert torch.equal(state, torch.get_rng_state())


@on_ranks(2)
def test_a_bad_argument_on_one_rank_raises_on_both(rank):
    with pytest.raises(ValueError, match="rounds must be"):
        calibrate(rounds=rank)


@pytest.mark.slow
def test_the_command_saves_a_profile(tmp_path):
    options = ["--out", tmp_path / "p.json", "--rounds=1", "--scale=0.01", "--device=cpu"]
    text = torchrun("-m", "--", "sharding.calibration", *options)
    assert str(profile := Profile.load(tmp_path / "p.json")) in text
    assert (profile.sources["exchange_s"], profile.sources["link_byte_s"]) == (
        "measured",
        "assumed",
    )
