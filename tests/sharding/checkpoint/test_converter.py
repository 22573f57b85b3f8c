import itertools
import math
import random

import numpy as np
import pytest
import torch

from sharding.checkpoint import Converter
from tests.support.ranks import on_ranks

SQUARE = np.arange(16).reshape(4, 4)


def layout(shape, mapping, group=None):
    group = list(range(math.prod(shape))) if group is None else group
    return {"process_shape": shape, "process_group": group, "dims_mapping": mapping}


def convert(pieces, old, new, rank=0):
    return Converter({"w": pieces}, {"w": old}, {"w": new}).convert(rank=rank)["w"]


def test_rows_become_columns_for_a_rank_named_by_its_place_in_the_group():
    found = convert(np.split(SQUARE, 2), layout([2], [0, -1]), layout([2], [-1, 0], [5, 3]), rank=3)
    assert found.tolist() == [[2, 3], [6, 7], [10, 11], [14, 15]]


def test_a_tensor_split_on_two_dimensions_is_merged_whole():
    pieces = [SQUARE[:2, :2], SQUARE[:2, 2:], SQUARE[2:, :2], SQUARE[2:, 2:]]
    assert np.array_equal(convert(pieces, layout([2, 2], [0, 1]), layout([1], [-1, -1])), SQUARE)


def test_a_size_that_does_not_divide_loses_no_row():
    found = [convert([np.arange(5)], layout([1], [-1]), layout([2], [0]), rank) for rank in (0, 1)]
    assert [piece.tolist() for piece in found] == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_converts_to_any_other(seed):
    rng = random.Random(seed)
    whole = torch.randn([rng.randint(0, 7) for _ in range(rng.randint(0, 3))]).bfloat16()

    def draw(cut):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        mapping = rng.sample([*range(len(shape)), -1, -1, -1], whole.dim())
        pieces = []
        for place in itertools.product(*map(range, shape)):
            piece = whole
            for dim, axis in enumerate(mapping):
                piece = piece if axis < 0 else cut(piece, shape[axis], dim)[place[axis]]
            pieces.append(piece if seed % 2 else piece.float().numpy())
        return layout(shape, mapping, rng.sample(range(99), len(pieces))), pieces

    def chunk(values, count, dim):
        return [*values.chunk(count, dim), *[values.narrow(dim, 0, 0)] * count]

    (old, pieces), (new, expected) = draw(torch.tensor_split), draw(chunk)
    for rank, piece in zip(new["process_group"], expected, strict=True):
        found = convert(pieces, old, new, rank)
        assert type(found) is type(piece)
        torch.testing.assert_close(found, piece, rtol=0, atol=0)


def named(old, new, **options):
    same = layout([1], [-1])
    tensors = {name: [np.array([number])] for number, name in enumerate(old)}
    return Converter(tensors, dict.fromkeys(old, same), dict.fromkeys(new, same)).convert(**options)


def test_strict_raises_and_non_strict_matches_whole_stems_and_lists_the_rest():
    old, new = ["fc.w_0", "user_emb_0"], ["fc.w_1", "emb_2"]
    with pytest.raises(ValueError, match=r"\['fc.w_1', 'emb_2'\] have a new layout but no old"):
        named(old, new)
    with pytest.warns(UserWarning, match="skipped"):
        found = named(old, new, strict=False)
    assert (list(found), found.renamed) == (["fc.w_1"], {"fc.w_1": "fc.w_0"})
    assert (found.missing_keys, found.unexpected_keys) == (["emb_2"], ["user_emb_0"])
    assert named(old, new, rename=dict(zip(old, new, strict=True)))["emb_2"] == 1
    with pytest.raises(ValueError, match="ambiguous"):
        named(["w_0", "w_1"], ["w_2"], strict=False)


@pytest.mark.parametrize(
    ("pieces", "old", "problem"),
    [
        ([SQUARE], layout([2], [0, -1]), "1 pieces for the 2 ranks"),
        ([SQUARE, SQUARE + 1], layout([2], [-1, -1]), "ranks 0 and 1 should hold copies"),
        ([SQUARE, SQUARE[:, :3]], layout([2], [0, -1]), "its dim 1 must be 4"),
        ([SQUARE, SQUARE / 2], layout([2], [0, -1]), "different types"),
        ([SQUARE], layout([1], [0]), "an entry for each dim"),
        ([SQUARE], layout([1], [0, 0]), "its own axis"),
        ([SQUARE], layout([2], [0, -1], [0]), "does not hold the 1 ranks"),
    ],
)
def test_pieces_that_do_not_fit_their_layout_are_refused_by_name(pieces, old, problem):
    with pytest.raises(ValueError, match=f"'w'.*{problem}"):
        convert(pieces, old, layout([1], [-1, -1]))


@on_ranks(2)
def test_the_rank_defaults_to_this_process(rank):
    whole = layout([1], [-1])
    assert convert([np.arange(2)], whole, layout([2], [0]), rank=None) == rank
    with pytest.raises(ValueError, match=f"rank {rank} is not in the new process_group"):
        convert([np.arange(2)], whole, layout([2], [0], [7, 8]), rank=None)
