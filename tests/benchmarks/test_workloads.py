"""The benchmark's batches are the ones that its docs describe."""

import json
from dataclasses import replace

import pytest

from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS, make_batches
from tests.support.models import SHARED

SHAPES = SHARED / "data/shapes/mlperf-dlrm-dcnv2.json"


@pytest.mark.skipif(not SHAPES.exists(), reason="the published shapes are not beside the project")
def test_the_tables_are_those_of_mlperf_with_capped_rows():
    published, workload = json.loads(SHAPES.read_text())["tables"], WORKLOADS["multi-hot"]
    assert workload.rows == tuple(min(table["rows"], 500_000) for table in published)
    assert GPU_WORKLOADS["small"].rows == tuple(min(t["rows"], 4_000_000) for t in published)
    assert workload.ids_per_sample == tuple(table["pooling"][0] for table in published)


def test_ranks_draw_different_ids_with_the_same_favourite():
    workload = replace(WORKLOADS["sequence"], rows=(1000,), ids_per_sample=(100,))
    (first, lengths), (second, _) = (
        make_batches(workload, "power-law", rank=rank, count=1)[0] for rank in (0, 1)
    )
    assert first[:100].tolist() != second[:100].tolist()
    assert first.mode().values == second.mode().values != 0
    assert (lengths.sum(), len(lengths)) == (len(first), 256)
    assert 1 <= lengths.min() < lengths.max() <= 199
