"""Measured inputs for the planner: what work costs on this cluster, and what the ids look like."""

from sharding.calibration.fitting import calibrate
from sharding.calibration.ids import measure_ids
from sharding.calibration.replanning import replan
from sharding.calibration.topology import measure_topology

__all__ = ["calibrate", "measure_ids", "measure_topology", "replan"]
