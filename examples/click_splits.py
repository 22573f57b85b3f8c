"""A click log as the DLRM example sees it: three splits of batches, and a model's score on one."""

import argparse
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from clicks import CATEGORIES, NAMES, Clicks, read_clicks
from generated_clicks import generate_clicks
from job import gather, place_in_job, total
from ratings import DataError
from torch import Tensor

from sharding import ExchangeError, KeyedJaggedTensor, pad_batches

FEATURES = NAMES[-CATEGORIES:]
# The places, in every ten records, of each split's.
SPLITS = {"training": range(8), "validation": range(8, 9), "held-out": range(9, 10)}
RECORDS = 200_000
# The counts are standardized by the training records among this many first ones.
SCALING_RECORDS = 20_000
# AUC is computed from a histogram of logits, so that its memory does not grow with the data.
BINS, MOST_LOGIT = 2**16, 16.0
Batch = tuple[Tensor, KeyedJaggedTensor, Tensor]


class ClickSplits:
    """Streams the records that the options name, each rank its own. All methods are collective."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self._options, self._device = options, device
        names = ", ".join(path.name for path in options.data or ())
        # Each rank takes its batches from whole tens of records.
        tens = -(-(options.steps or 0) * options.batch_size // len(SPLITS["training"]))
        self._records = options.records or 10 * tens * place_in_job()[1] or RECORDS
        self.source = names or f"{self._records:,} generated clicks (not real data)"
        self._mean, self._deviation = self._measure_counts()

    def batches(self, split: str) -> Iterator[Batch]:
        """Yield the numbers, the categories and the labels of a split, until all ranks run out."""
        steps = self._options.steps
        steps = steps and -(-steps * len(SPLITS[split]) // len(SPLITS["training"]))
        return _agreeing(map(self._as_batch, islice(self._read(split), steps)))

    @torch.no_grad()
    def score(self, model: Callable[..., Tensor], split: str) -> tuple[int, dict[str, Any]]:
        """Return a split's number of records, and a model's AUC and log loss where it has them."""
        histogram = torch.zeros(2 * BINS, dtype=torch.int64, device=self._device)
        losses = torch.zeros((), dtype=torch.float64, device=self._device)
        for numbers, categories, labels in self.batches(split):
            logits = model(numbers, categories)
            losses += F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
            bins = ((logits / (2 * MOST_LOGIT) + 0.5) * BINS).long().clamp(0, BINS - 1)
            histogram.index_add_(0, bins + BINS * labels.long(), torch.ones_like(bins))
        others, clicks = total(histogram).double().view(2, BINS)
        pairs, wins = others.sum() * clicks.sum(), (clicks * (others.cumsum(0) - others / 2)).sum()
        count, loss = int(histogram.sum()), float(total(losses))
        auc = float(wins / pairs) if pairs else None
        return count, {"auc": auc, "log_loss": loss / count if count else None}

    def _read(self, split: str) -> Iterator[Clicks]:
        (rank, ranks), places, options = place_in_job(), SPLITS[split], self._options

        def wants(number: Any) -> Any:
            tens, place = divmod(number, 10)
            return (place >= places.start) & (place < places.stop) & (tens % ranks == rank)

        if options.data:
            return read_clicks(options.data, options.batch_size, wants)
        return generate_clicks(self._records, options.batch_size, wants)

    def _measure_counts(self) -> tuple[np.ndarray, np.ndarray]:
        steps = -(-SCALING_RECORDS // self._options.batch_size // place_in_job()[1])
        try:
            own, problem = [each.counts for each in islice(self._read("training"), steps)], None
        except DataError as error:
            own, problem = [], str(error)
        ranks = gather((own, problem))
        for _, problem in ranks:
            if problem:
                raise DataError(problem)
        if not (parts := [part for own, _ in ranks for part in own]):
            raise DataError(f"{self.source} has no records to train on")
        logs = np.ma.masked_invalid(_signed_log(np.concatenate(parts)))
        return logs.mean(0).filled(0), logs.std(0).filled(1).clip(min=0.1)

    def _as_batch(self, clicks: Clicks) -> Batch:
        # Counts have long tails, and one that is missing says something else than a 0.
        scaled = (_signed_log(clicks.counts) - self._mean) / self._deviation
        numbers = np.concatenate([np.nan_to_num(scaled).clip(-5, 5), np.isnan(scaled)], axis=1)
        arrays = numbers.astype(np.float32), clicks.categories.T.flatten(), clicks.labels
        dense, ids, labels = (torch.from_numpy(each).to(self._device) for each in arrays)
        return dense, KeyedJaggedTensor(FEATURES, ids, lengths=torch.ones_like(ids)), labels.float()


def _signed_log(counts: np.ndarray) -> np.ndarray:
    return np.sign(counts) * np.log1p(np.abs(counts))


def _agreeing(batches: Iterator[Batch]) -> Iterator[Batch]:
    try:
        yield from pad_batches(batches)
    except ExchangeError:
        raise
    except RuntimeError as error:
        # Another rank has met a bad line.
        raise DataError(str(error)) from None
