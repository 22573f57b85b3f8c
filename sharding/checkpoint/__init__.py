"""Checkpoints that load under any plan, world size or float precision."""

from sharding.base.errors import CheckpointError
from sharding.checkpoint.converter import Converter
from sharding.checkpoint.loading import LoadResult, load
from sharding.checkpoint.reader import exists
from sharding.checkpoint.saving import save

__all__ = ["CheckpointError", "Converter", "LoadResult", "exists", "load", "save"]
