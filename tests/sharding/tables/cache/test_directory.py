import numpy as np
import pytest

from sharding.tables.cache.directory import Directory


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", range(12))
def test_every_row_gets_its_own_slot_and_the_lowest_scores_go_first(seed):
    rng, is_static = np.random.default_rng(seed), seed % 2 == 1
    capacity, counts = int(rng.choice([1, 7, 60])), rng.integers(9, size=200).astype(np.float32)
    directory, scores, unaged = Directory(capacity, counts, is_static=is_static), {}, 0
    for _ in range(300):
        ids = rng.zipf(1.2, rng.integers(40)) % 200
        found, hits, places, victims = directory.admit(ids, counts=True, pins=False)
        asked, evicted = set(ids.tolist()), set(victims[victims >= 0].tolist())
        assert directory.rows[found].tolist() == ids.tolist()
        assert (hits, len(places)) == (len(asked & set(scores)), len(asked - set(scores)))
        spare = set(scores) - asked
        assert evicted <= spare
        assert len(evicted) == min(max(len(asked | set(scores)) - capacity, 0), len(spare))
        assert all(scores[a] <= scores[b] for a in evicted for b in spare - evicted)

        directory.shorten(capacity)
        for row in ids.tolist():
            scores[row] = (counts[row], -row) if is_static else scores.get(row, 0) + np.float32(1)
        scores = {row: scores[row] for row in directory.rows[: directory.filled].tolist()}
        assert set(np.flatnonzero(directory.find(np.arange(200)) >= 0)) == set(scores)
        if not is_static and (unaged := unaged + len(ids)) >= 32 * capacity:
            scores, unaged = {row: score / 2 for row, score in scores.items()}, 0


def test_a_row_that_was_once_popular_gives_way_in_time():
    directory = Directory(2)
    directory.admit(np.zeros(1000, dtype=np.int64), counts=True, pins=False)
    for step in range(700):
        directory.admit(np.array([1 + step % 2]), counts=True, pins=False)
    assert sorted(directory.rows[:2]) == [1, 2]
