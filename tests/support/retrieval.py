"""Retrieval in one process of plain PyTorch, and tables to try it on."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from sharding import JaggedTensor

LIMITS = {
    "search.BLOCK_ROWS": {"cpu": 70, "cuda": 70},
    "search.BLOCK_QUERIES": 4,
    "exact_softmax.MAX_BLOCK_ROWS": 17,
}


@contextmanager
def small_blocks():
    with ExitStack() as stack:
        for name, value in LIMITS.items():
            stack.enter_context(mock.patch(f"sharding.retrieval.{name}", value))
        yield


def jagged(lists):
    values = torch.tensor([each for own in lists for each in own], dtype=torch.int64)
    return JaggedTensor(values, lengths=torch.tensor(list(map(len, lists)), dtype=torch.int64))


def full_sort(ids, rows, queries, k, excluded=None, normalize=False):
    """Return the scores and the ids that `top_k` must."""
    rows, queries = rows.detach().double().cpu(), queries.detach().double().cpu()
    if normalize:
        rows, queries = F.normalize(rows), F.normalize(queries)
    scores = torch.full((len(queries), k), -math.inf)
    best = torch.full((len(queries), k), -1)
    for n, query in enumerate(queries):
        pairs = zip((-(rows * query).sum(1).float()).tolist(), ids.tolist(), strict=True)
        left_out = set(excluded[n] if excluded else ())
        for place, (score, own) in enumerate(sorted(p for p in pairs if p[1] not in left_out)[:k]):
            scores[n, place], best[n, place] = -score, own
    return scores, best


def cross_entropy(ids, rows, queries, targets, drawn=None, temperature=1.0, normalize=False):
    """Return the mean loss over some rows. A target that is not among them has a row of zeros.

    Args:
        drawn: The negatives, and how often each is expected.
    """
    if normalize:
        rows, queries = F.normalize(rows), F.normalize(queries)

    def logits_of(wanted):
        return queries @ ((wanted[:, None] == ids).to(rows) @ rows).T / temperature

    if drawn is None and torch.isin(targets, ids).all():
        places = (targets[:, None] == ids).nonzero()[:, 1]
        losses = F.cross_entropy(queries @ rows.T / temperature, places, reduction="none")
    else:
        others, expected = drawn or (ids, torch.ones(len(ids)))
        wrong = (logits_of(others) - expected.log()).masked_fill(
            targets[:, None] == others, -math.inf
        )
        logits = torch.cat([logits_of(targets).diagonal()[:, None], wrong], 1)
        losses = F.cross_entropy(logits, torch.zeros_like(targets), reduction="none")
    return losses.sum() / max(len(queries), 1)


def uniform_draw(ids, count, seed):
    """Return what is drawn from some ids, in their rows' order, with a generator of this seed."""
    numbers = torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(seed))
    if not len(ids):
        return ids, torch.ones(0)
    return ids[numbers % len(ids)], torch.full((count,), count / len(ids))
