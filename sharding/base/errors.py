"""The errors that a sharded job raises."""


class InputError(ValueError):
    """A batch is invalid. Every rank raises it, nothing has changed, and the next call works."""


class ExchangeError(RuntimeError):
    """A rank died or did not arrive in time. The job cannot go on."""


class CacheError(RuntimeError):
    """A cache could not move its rows, as on a full disk. The job must start again."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is damaged or does not fit. Every rank raises it."""
