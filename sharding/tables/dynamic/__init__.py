"""Dynamic tables, in which any int64 id gets a row of its own."""
