"""A cache of a shard's rows: slots on the device, over host memory or a scratch file."""
