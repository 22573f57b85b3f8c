"""How a dynamic table's rows form buckets. An id stays in one bucket, so a plan never cuts one."""

# The last bucket also takes the remainder, so that none is small. Stored tables depend on this.
BUCKET_ROWS = 128
# An int64 id, an int64 stamp and a one-byte digest beside each row.
DYNAMIC_ROW_BYTES = 17
# Hashes choose a row in 64-bit arithmetic, and a rank numbers its own rows in 32 bits.
MAX_CAPACITY, MAX_PIECE_ROWS = 2**38, 2**31 - 1
NOT_CACHED = "cannot be cached; drop cache_ratio, and give it a capacity that fits in memory"
NOT_ON_TORCHREC = "TorchRec has no such table; run this model on shardwise"


def bucket_count(capacity: int) -> int:
    """Return the number of buckets of a table."""
    return max(capacity // BUCKET_ROWS, 1)


def bucket_edge(capacity: int, bucket: int) -> int:
    """Return the first row of a bucket, or past the last one the capacity."""
    return bucket * BUCKET_ROWS if bucket < bucket_count(capacity) else capacity


def nearest_edge(capacity: int, row: int) -> int:
    """Return the bucket edge that is nearest to a row."""
    below = min(row // BUCKET_ROWS, bucket_count(capacity) - 1)
    edges = bucket_edge(capacity, below), bucket_edge(capacity, below + 1)
    return min(edges, key=lambda edge: abs(edge - row))
