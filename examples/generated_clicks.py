"""Clicks that are as hard to learn as a real log's.

Most categories are seen once, a third of the counts are missing, and a quarter of the records are
clicks. Chance decides so much that the best possible AUC is about 0.8.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from clicks import CATEGORIES, COUNTS, MISSING, Clicks

from sharding import hash_ids

BLOCK_RECORDS = 2_000
# Each feature's number of categories, from a handful to millions, and how often it is empty.
SIZES = np.geomspace(3, 10**7, CATEGORIES).astype(np.int64)
EMPTY_SHARES = np.where(np.arange(CATEGORIES) % 4 == 1, 0.3, 0.0)
INTERACTING_PAIRS, FACTORS = 12, 2


def generate_clicks(records: int, size: int, wants: Callable[[Any], Any]) -> Iterator[Clicks]:
    """Yield batches of the wanted records. A record depends only on its number."""
    left = [each[:0] for each in generate_block(0)[0]]
    for start in range(0, records, BLOCK_RECORDS):
        kept = np.flatnonzero(wants(np.arange(start, min(start + BLOCK_RECORDS, records))))
        block = generate_block(start // BLOCK_RECORDS)[0]
        left = [np.concatenate([old, new[kept]]) for old, new in zip(left, block, strict=True)]
        while len(left[0]) >= (size if start + BLOCK_RECORDS < records else 1):
            yield Clicks(*(each[:size] for each in left))
            left = [each[size:] for each in left]


def generate_block(number: int) -> tuple[Clicks, np.ndarray]:
    """Return some records, and the true logit of each."""
    truth, generator = np.random.default_rng(0), np.random.default_rng([1, number])
    # The share of the category in place n falls as 1 / n.
    places = ((SIZES + 1.0) ** generator.random((BLOCK_RECORDS, CATEGORIES))).astype(np.int64)
    places[generator.random(places.shape) < EMPTY_SHARES] = 0
    keys = places * CATEGORIES + np.arange(CATEGORIES)
    logits = _effects(keys, 0) @ truth.exponential(0.115, CATEGORIES)
    for first, second in (truth.choice(CATEGORIES, 2, False) for _ in range(INTERACTING_PAIRS)):
        for factor in range(1, FACTORS + 1):
            logits += 0.1 * _effects(keys[:, first], factor) * _effects(keys[:, second], factor)

    # The counts share a cause, have long tails, and say something also by being missing.
    shape = BLOCK_RECORDS, COUNTS
    causes = 0.8 * generator.normal(size=shape) + 0.6 * generator.normal(size=(BLOCK_RECORDS, 1))
    counts = np.floor(np.exp(truth.uniform(0, 5, COUNTS) + truth.uniform(1, 2, COUNTS) * causes))
    is_missing = generator.random(shape) < np.linspace(0, 2 / 3, COUNTS)
    effects = np.tanh(causes - truth.normal(0, 0.5, COUNTS)) * truth.normal(0, 0.29, COUNTS)
    logits += np.where(is_missing, truth.normal(0, 0.2, COUNTS), effects).sum(1) - 1.3

    labels = (generator.random(BLOCK_RECORDS) < 1 / (1 + np.exp(-logits))).astype(np.int64)
    categories = np.where(places == 0, MISSING, _hash(keys, 2**32))
    return Clicks(labels, np.where(is_missing, np.nan, counts), categories), logits


def _effects(keys: np.ndarray, kind: int) -> np.ndarray:
    """Return a fixed number for each key, of mean 0 and variance 1."""
    return (_hash(~(keys * (FACTORS + 1) + kind), 2**24) / 2**24 - 0.5) * 12**0.5


def _hash(keys: np.ndarray, size: int) -> np.ndarray:
    return hash_ids(torch.from_numpy(keys), size).numpy()
