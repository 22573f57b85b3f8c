import numpy as np
import pytest
from generated_clicks import generate_block, generate_clicks
from scipy.stats import mannwhitneyu


def test_they_are_as_hard_as_a_real_log():
    blocks, logits = zip(*map(generate_block, range(10)), strict=True)
    labels, counts, categories = map(np.concatenate, zip(*blocks, strict=True))
    clicked, others = (np.concatenate(logits)[labels == label] for label in (1, 0))
    best_auc = mannwhitneyu(clicked, others).statistic / len(clicked) / len(others)
    assert best_auc == pytest.approx(0.8, abs=0.015)
    assert labels.mean() == pytest.approx(1 / 4, abs=0.02)
    assert np.isnan(counts).mean() == pytest.approx(1 / 3, abs=0.01)
    seen = np.concatenate([np.unique(each, return_counts=True)[1] for each in categories.T])
    assert (seen == 1).mean() > 0.7


def test_a_record_depends_only_on_its_number():
    (whole,) = generate_clicks(4_100, 5_000, lambda numbers: numbers >= 0)
    parts = list(generate_clicks(4_010, 700, lambda numbers: numbers % 2 == 1))
    assert [len(each.labels) for each in parts] == [700, 700, 605]
    for found, expected in zip(zip(*parts, strict=True), whole, strict=True):
        np.testing.assert_array_equal(np.concatenate(found), expected[1:4_010:2])
