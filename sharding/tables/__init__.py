"""Tables: their configs and first values, the shard that a rank holds, and where its rows lie."""
