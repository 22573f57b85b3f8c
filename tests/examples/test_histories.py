import math
from dataclasses import replace

import next_item
import numpy as np
import pytest
from histories import Task, read_data
from ratings import Histories

# Of the items before the held-out ones, 0 is the most popular and 1 the next.
DATA = Histories(
    [*map(np.array, ([0, 1, 2], [0, 3, 1], [0, 1, 0]))], [7, 8, 9], [*"abcd"], "", np.arange(4)
)


def test_a_held_out_item_is_ranked_among_those_not_yet_met_even_if_it_has_been_met():
    task = Task(DATA, next_item.parse_options([]))
    metrics, best = task.evaluate(task.most_popular)
    assert metrics == pytest.approx({"hit@10": 1, "ndcg@10": (1 / math.log2(3) + 2) / 3})
    assert task.describe(best).splitlines()[1:] == ["  1. d", "  2. c", "The held-out item was c."]


def test_items_that_share_a_row_come_in_order_of_popularity():
    task = Task(DATA, next_item.parse_options(["--hashed", "--rows", "1"]))
    plain = Task(DATA, next_item.parse_options([]))
    assert task.evaluate(task.most_popular) == plain.evaluate(plain.most_popular)


def test_training_never_sees_a_held_out_item():
    data = replace(DATA, sequences=[np.array([0, 1, 2, 3])])
    windows = Task(data, next_item.parse_options([])).sample(np.random.default_rng(0), 50, 2)
    assert {tuple(each) for each in windows} == {(0, 1), (0, 1, 2)}


def test_validating_drops_the_held_out_items():
    whole, shorter = (read_data(next_item.parse_options(o)) for o in ([], ["--validate"]))
    assert shorter.sequences[0].tolist() == whole.sequences[0][:-1].tolist()
