"""Seeds for random tests."""

import pytest


def seeds(count, *, fast):
    """Return `count` seeds, of which all but the first `fast` are marked slow."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= fast)) for seed in range(count)]
