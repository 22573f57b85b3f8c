"""Reading ahead yields what a plain loop would, or raises."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from sharding.base.streams import SideStream
from sharding.parallel.read_ahead import ReadAhead


@pytest.fixture
def ahead():
    return ReadAhead(cpu := torch.device("cpu"), SideStream(cpu))


def in_place():
    values = torch.zeros(2)
    while True:
        yield values.add_(1)


def through_numpy():
    values = np.zeros(2)
    while True:
        values += 1
        yield torch.from_numpy(values)


def in_one_container():
    container = {}
    while True:
        container["values"] = torch.rand(2)
        yield container


@pytest.mark.parametrize("batches", [in_place, through_numpy, in_one_container])
def test_writing_over_the_last_batch_is_refused(ahead, batches):
    with pytest.raises(RuntimeError, match="wrote its next batch over the last"):
        ahead.take(batches())


def test_batches_may_share_memory_that_keeps_its_values(ahead):
    rows, odd = torch.zeros(3, 2), torch.tensor([[torch.nan, 1], [0, 2]]).T
    same = [odd, odd.to_sparse(), torch.tensor(True), torch.empty(0, 3), torch.ones(1).expand(4)]
    batches = ((rows[index].fill_(index), same) for index in range(3))
    assert [ahead.take(batches)[0][0].tolist() for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("steps", [2, 4])
def test_persistent_workers_start_each_epoch_anew(ahead, steps):
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, timeout=60)
    for _ in range(2):
        batches = iter(loader)
        assert [ahead.take(batches)[0].item() for _ in range(steps)] == list(range(steps))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("around", [iter, zip])
def test_only_an_abandoned_iterator_is_let_go(ahead, around):
    sources = [(n for n in range(9)) for _ in range(2)]
    alive = [weakref.ref(source) for source in sources]
    kept, dropped = map(around, sources)
    first, _ = map(ahead.take, (kept, dropped))
    del sources, dropped
    ahead.take(iter([0]))
    gc.collect()
    assert [each() is not None for each in alive] == [True, False]
    assert ahead.take(kept)[0] == first[1]


def test_a_new_iterator_at_each_step_warns_of_the_lost_batches(ahead):
    batches = iter(range(20))
    for _ in range(2):
        epoch = iter(range(9))
        assert [ahead.take(epoch)[0] for _ in range(2)] == [0, 1]
    with pytest.warns(UserWarning, match="a new iterator at each step"):
        assert [ahead.take(map(abs, batches))[0] for _ in range(3)] == [0, 2, 4]
