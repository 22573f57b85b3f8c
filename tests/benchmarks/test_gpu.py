"""The GPU benchmark, as far as it runs on CPU."""

import pytest
import torch

from benchmarks.gpu import least_bytes, measure
from benchmarks.workloads import Workload
from planner import DataType
from tests.support import peer
from tests.support.ranks import run


def test_the_floor_counts_each_distinct_row_of_each_table_once():
    workload = Workload((9, 9), (2, 1), 4, 1)
    batch = torch.tensor([5, 5, 5]), torch.tensor([2, 1])
    ids, outputs = 3 * 8, 2 * 16
    assert least_bytes(workload, batch, None) == 2 * (ids + outputs) + 3 * 2 * 16
    assert least_bytes(workload, batch, DataType.INT8) == ids + outputs + 2 * (4 + 4)


@pytest.mark.slow
@peer.needs_torchrec
def test_a_dry_run_gives_a_row_for_each_side():
    (rows,) = run(1, lambda: [cells for cells, _ in measure("small", 1, torch.device("cpu"))])
    assert [row[2] for row in rows] == ["shardwise", "torchrec", "deferred"] * 2
