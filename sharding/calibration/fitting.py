"""Timing the probes, and fitting the cost model's constants to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from planner import Profile
from planner.cost.workload import Floats
from planner.spec.errors import require_count
from planner.spec.profiles import CONSTANTS, MEASURED, default_profile
from planner.spec.topology import running_topology
from sharding.calibration.probes import Probe, build_probes, measure_network
from sharding.parallel.job import join_job

# How strongly a constant is held to its built-in value, against 1 for each probe's time. It decides
# only between constants that the probes cannot tell apart.
_PRIOR_WEIGHT = 0.06
# A constant counts as measured if it makes up this share of some probe's time.
_MIN_SHARE = 0.03
_MAX_FITS, _DIFFERENCE_STEP = 3, 1e-6
# Latency and the link are timed by themselves. Duplex goes with the backend: under Gloo one core
# does both directions. Every call has as many launches and waits, so `call_s` absorbs their error.
_NOT_FITTED = ("exchange_s", "peer_s", "network_s", "link_byte_s", "duplex", "launch_s", "wait_s")
_FITTED = tuple(name for name in CONSTANTS if name not in _NOT_FITTED)
# A GPU needs larger batches than a core does before its work shows above the latency.
_SCALES = {"cpu": 1, "cuda": 8}


def calibrate(
    *,
    device: torch.device | str | None = None,
    process_group: dist.ProcessGroup | None = None,
    rounds: int = 3,
    scale: float | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Profile:
    """Return a profile fitted to small jobs on these ranks, the same on all. Collective.

    Nothing else should be running. A constant that hardly affects the jobs, such as the link
    on a single host, keeps its built-in value and is not marked as measured.

    Args:
        device: Defaults to the current GPU under NCCL, and otherwise to the CPU.
        rounds: How often each job is timed. The jobs take turns, so drift affects all alike.
        scale: The size of their tables and batches: 1 on CPU and 8 on CUDA unless given. A rank
            needs about `scale` GiB.
        progress: Called with the timings done and their total.
    """
    context = join_job(torch.nn.Module(), process_group, device, None)

    def check() -> tuple[int, float]:
        require_count("rounds", rounds)
        if scale is not None and not 0 < scale < np.inf:
            raise ValueError(f"scale must be a number above 0, got {scale!r}")
        return rounds, scale or _SCALES[context.device.type]

    topology = running_topology(context.device.type, context.world_size)
    (rounds, scale), topology = context.gather(
        (context.run_and_sync_errors(check, "calibration"), topology), "calibration"
    )[0]
    with torch.random.fork_rng(devices=[context.device] if context.device.type == "cuda" else []):
        probes = list(build_probes(topology, context.device, process_group, scale))
    seconds: list[list[float]] = [[] for _ in probes]
    # The first round compiles the kernels and sizes the buffers.
    for done in range((1 + rounds) * len(probes)):
        timed = probes[done % len(probes)].step_seconds()
        seconds[done % len(probes)] += timed if done >= len(probes) else []
        if progress:
            progress(done + 1, (1 + rounds) * len(probes))
    medians = np.mean(context.gather(np.median(seconds, axis=1), "calibration"), axis=0)
    start = default_profile(context.device.type)
    # What was measured on another machine is only assumed for this one.
    sources = {name: source for name, source in start.sources.items() if source != MEASURED}
    kind = torch.cuda.get_device_name(context.device) if context.device.type == "cuda" else "CPU"
    origin = f"measured on {topology.world_size} {kind} ranks, {topology.host_size} a host"
    start = replace(start, name="calibrated", origin=origin, sources=sources)
    start = measure_network(context, topology, start)
    own = context.run_and_sync_errors(
        lambda: start if context.rank else fit_profile(probes, medians, start), "calibration"
    )
    return context.gather(own, "calibration")[0]


def predict_seconds(probes: Sequence[Probe], profile: Profile) -> Floats:
    """Return each probe's step under the cost model."""
    return np.array([probe.problem.reprice(probe.solution, profile) for probe in probes])


def fit_profile(probes: Sequence[Probe], seconds: Floats, start: Profile) -> Profile:
    """Return the profile, near `start`, with the least squared relative error on the probes.

    A step is linear in the constants for as long as the same rank is the slowest. So the fit is
    made to slopes, which are far cheaper than the model, and made again if the model then differs.
    """

    def scaled(factors: Floats) -> Profile:
        pairs = zip(_FITTED, factors.tolist(), strict=True)
        values: dict[str, Any] = {name: getattr(start, name) * factor for name, factor in pairs}
        return replace(start, **values)

    factors, predicted = np.ones(len(_FITTED)), predict_seconds(probes, start)
    for _ in range(_MAX_FITS):
        steps = np.diag(factors * _DIFFERENCE_STEP)
        stepped = [predict_seconds(probes, scaled(factors + step)) for step in steps]
        slopes = (np.array(stepped) - predicted).T / steps.diagonal()
        rest = (predicted - slopes @ factors).clip(min=0)
        parts = slopes * _fit_line(rest, slopes, seconds)
        is_visible = (parts.T / (rest + parts.sum(axis=1))).max(axis=1) >= _MIN_SHARE
        factors = np.ones(len(_FITTED))
        factors[is_visible] = _fit_line(rest + slopes @ ~is_visible, slopes[:, is_visible], seconds)
        predicted = predict_seconds(probes, scaled(factors))
        if np.allclose(predicted, rest + slopes @ factors, rtol=0.01, atol=0):
            break
    measured = dict.fromkeys(compress(_FITTED, is_visible), MEASURED)
    return replace(scaled(factors), sources={**start.sources, **measured})


def _fit_line(rest: Floats, slopes: Floats, seconds: Floats) -> Floats:
    """Return the positive factors, near 1, that bring `rest + slopes @ factors` near `seconds`."""
    from scipy.optimize import least_squares

    def errors(logs: Floats) -> Floats:
        return np.append(np.log((rest + slopes @ np.exp(logs)) / seconds), _PRIOR_WEIGHT * logs)

    return np.exp(least_squares(errors, np.zeros(slopes.shape[1]), ftol=1e-6).x)
