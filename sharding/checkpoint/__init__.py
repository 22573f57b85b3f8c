"""Checkpoints that load under any plan, world size or float precision."""

from sharding.base.errors import CheckpointError
from sharding.checkpoint.converter import Converter
from sharding.checkpoint.loading import LoadResult, load
from sharding.checkpoint.reader import exists
from sharding.checkpoint.refreshing import refresh
from sharding.checkpoint.saving import async_save, save

__all__ = [
    "CheckpointError",
    "Converter",
    "LoadResult",
    "async_save",
    "exists",
    "load",
    "refresh",
    "save",
]
