import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.tables.boxes import index_within, tiles, whole_box

SPANS = st.tuples(st.integers(0, 2), st.integers(1, 3)).map(lambda ends: range(*ends))


@given(st.lists(st.tuples(SPANS, SPANS), max_size=4))
@settings(max_examples=500, derandomize=True, database=None, deadline=None)
def test_boxes_tile_exactly_when_they_cover_each_value_once(boxes):
    counts, expected = np.zeros((3, 3)), np.pad(np.ones((2, 2)), (0, 1))
    for box in boxes:
        counts[index_within(box, whole_box((3, 3)))] += 1
    assert tiles(boxes, whole_box((2, 2))) == np.array_equal(counts, expected)
