"""The floor counts the bytes that its docs describe, and every stage has its range."""

from dataclasses import replace

import pytest
import torch

from benchmarks.floor import STAGES, least_bytes, stage_ms
from benchmarks.sides import build_shardwise, gradient_noise
from benchmarks.workloads import MADE_UP, Workload, make_batches
from tests.support.ranks import on_ranks

ROW = 4 * 8


@pytest.mark.parametrize(
    ("pooled", "output_rows", "crossing"),
    [(True, 2, (12 + 2 * ROW) + (4 + 2 * ROW)), (False, 6, 4 * (4 + 2 * ROW))],
)
def test_bytes_are_counted_once_for_each_distinct_row(pooled, output_rows, crossing):
    workload = replace(Workload((9,), (3,), 8, 1), pooled=pooled)
    batches = [(torch.tensor(ids), torch.tensor([3]).int()) for ids in ([1, 2, 3], [3, 3, 3])]
    read, written, sent = least_bytes(workload, batches)
    assert 2 * read == 6 * 8 + 2 * 4 + output_rows * ROW + 3 * (2 * ROW + 4)
    assert 2 * written == output_rows * ROW + 3 * (ROW + 4)
    assert 2 * sent == crossing / 2


@on_ranks(2)
def test_the_profiler_sees_every_stage(rank):
    workload = replace(MADE_UP["tiny"], batch_size=65)
    batches = make_batches(workload, "uniform", rank=rank)
    found = stage_ms(build_shardwise(workload), batches, gradient_noise(workload))
    assert [each > 0 for each in found] == [True] * (len(STAGES) + 1)
