"""The row formats."""

import pytest
import torch

from planner import DataType
from quant.codec import decode, encode, row_bounds
from tests.support.models import assert_equal, kernels

INTEGERS = (DataType.INT8, DataType.INT4, DataType.INT2)


@pytest.mark.parametrize(
    ("width", "row", "stored", "read"),
    [
        (DataType.INT8, [-1, 0, 0.3, 14.9375], "00 10 15 ff 00 2c 00 bc", [-1, 0, 0.3125, 14.9375]),
        (
            DataType.INT4,
            [-1, 0, 0.25, 0.75, 2, 3.1, 5, 6.5],
            "20 42 86 fc 00 38 00 bc",
            [-1, 0, 0, 1, 2, 3, 5, 6.5],
        ),
        (
            DataType.INT2,
            [-1, 0, 1, 2, 2, 0.5, 1.5, -1],
            "e4 2b 00 3c 00 bc",
            [-1, 0, 1, 2, 2, 1, 1, -1],
        ),
    ],
)
def test_a_row_is_codes_then_scale_then_bias(width, row, stored, read):
    packed = encode(torch.tensor([row]), width)
    assert bytes(packed[0].tolist()).hex(" ") == stored
    assert_equal(decode(packed, width), [read])


@pytest.mark.parametrize("width", INTEGERS)
@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [1, 2, 7, 64, 130])
def test_the_quantizer_gives_the_bytes_of_fbgemm(width, source, dim):
    pytest.importorskip("fbgemm_gpu")
    scales = 10.0 ** torch.randint(-9, 4, (4000, 1))
    rows = ((torch.randn(4000, dim) + 3 * torch.randn(4000, 1)) * scales).to(source)
    rows[:50] = rows[:50, :1].clone()
    # Where a row's least value is both 0.0 and -0.0, FBGEMM's choice depends on its SIMD width.
    rows = rows.where(rows != 0, torch.tensor([0.0, -0.0]).repeat(2000)[:, None].to(source))
    rows[50] = 0
    padded = torch.cat([rows, rows[:, -1:].expand(-1, -dim % 8)], dim=1).float()
    theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(padded, width.bits)
    ours = encode(rows, width)
    assert_equal(ours, torch.cat([theirs[:, : -(-dim * width.bits // 8)], theirs[:, -4:]], dim=1))
    values = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(theirs, width.bits)
    assert_equal(decode(ours, width, dim), values[:, :dim])


def test_a_row_with_both_zeros_has_one_bias_however_its_columns_are_cut():
    rows = torch.tensor([[0.0, 1, -0.0], [-0.0, 1, 0.0]])
    bounds = torch.maximum(row_bounds(rows[:, :2]), row_bounds(rows[:, 2:]))
    assert encode(rows)[:, -1].tolist() == encode(rows, bounds=bounds)[:, -1].tolist() == [128] * 2


@pytest.mark.parametrize("width", INTEGERS)
@pytest.mark.parametrize("dim", [1, 3, 64])
def test_values_read_back_within_half_a_step_and_the_rounding_of_the_scale(width, dim):
    rows = torch.randn(500, dim) + 5
    step = (rows.amax(1) - rows.amin(1)) / (2**width.bits - 1)
    bound = step / 2 + 2**-10 * rows.abs().amax(1)
    assert ((decode(encode(rows, width), width, dim) - rows).abs().amax(1) <= bound).all()


@pytest.mark.parametrize("width", INTEGERS)
def test_the_cpu_kernels_give_what_torchs_operators_do(width):
    rows = torch.randn(300, 37) * 10.0 ** torch.randint(-9, 4, (300, 1))
    odd = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-40, 1])
    pairs, found = torch.cartesian_prod(odd, odd), []
    for choice in ("auto", "torch"):
        with kernels(choice):
            finite = pairs[pairs.isfinite().all(1)]
            found.append([encode(rows[:, 1:].T, width), encode(finite, width), row_bounds(pairs)])
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
