"""Users' histories as the next-item examples use them: options, windows, and held-out metrics."""

import argparse
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from job import gather, place_in_job
from ratings import DataError, Histories, at_least, generate_histories, local_path, read_histories

from sharding import checkpoint, hash_ids

TOP, SERVING_BATCH, RAW_ID_ROWS = 10, 128, 32_768
Lists = Sequence[np.ndarray]
# Takes histories and the ids to leave out for each, and returns `[histories, TOP]` ids. Collective.
Recommender = Callable[[Lists, Lists], np.ndarray]


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say what the histories are, and which ids the model is given."""
    add, kinds = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--data", type=local_path, metavar="FILE", help="MovieLens ratings")
    add("--seed", type=at_least(0), default=0, help="of generated histories, and of training")
    add("--validate", action="store_true", help="drop each last item, and hold out the one before")
    kinds.add_argument("--dynamic", action="store_true", help="give each raw item id its own row")
    kinds.add_argument("--hashed", action="store_true", help="hash raw item ids onto shared rows")
    add("--rows", type=at_least(1), help=f"item rows under either (default {RAW_ID_ROWS})")


def read_data(options: argparse.Namespace) -> Histories:
    """Return the histories, or end. Unless ids are raw, items are numbered from 0."""
    if not (raw_ids := options.dynamic or options.hashed) and options.rows:
        raise SystemExit("error: --rows needs --dynamic or --hashed")
    try:
        if options.data:
            data = read_histories(options.data, raw_ids=raw_ids)
        else:
            data = generate_histories(options.seed, raw_ids=raw_ids)
    except DataError as error:
        raise SystemExit(f"error: {error}") from None
    if not options.validate:
        return data
    if not (kept := [n for n, sequence in enumerate(data.sequences) if len(sequence) > 3]):
        raise SystemExit("error: --validate needs a user with 4 or more ratings")
    sequences, users = [data.sequences[n][:-1] for n in kept], [data.user_ids[n] for n in kept]
    return replace(data, sequences=sequences, user_ids=users, source=f"{data.source}, to validate")


class Task:
    """Predicting each user's last item from the others.

    Attributes:
        rows: Those of the item table.
        ids: The id that the model is given for each item.
        distribution: Those ids and their weights as negatives, which grow with their popularity.
    """

    def __init__(self, data: Histories, options: argparse.Namespace) -> None:
        self.data, self.ids, is_raw = data, data.item_ids, options.dynamic or options.hashed
        self.rows = (options.rows or RAW_ID_ROWS) if is_raw else len(self.ids)
        if options.hashed:
            self.ids = hash_ids(torch.from_numpy(self.ids), self.rows).numpy()
        self._sequences = [data.item_ids.searchsorted(each) for each in data.sequences]
        self._known = [self.ids[each[:-1]] for each in self._sequences]
        known = np.concatenate([each[:-1] for each in self._sequences])
        counts = np.bincount(known, minlength=len(self.ids))
        self.distribution = torch.from_numpy(self.ids), torch.from_numpy((counts + 1) ** 0.75)
        # Between sampling users and ratings, so that the keenest users do not drown the rest.
        shares = np.sqrt([len(each) - 1 for each in self._known])
        self._shares = shares / shares.sum()
        self._items: dict[int, list[int]] = {}
        for item in np.argsort(-counts, kind="stable").tolist():
            self._items.setdefault(int(self.ids[item]), []).append(item)

    def __str__(self) -> str:
        sizes = len(self._known), len(self.ids), sum(map(len, self._sequences))
        return self.data.source + ": {:,} users, {:,} items, {:,} events".format(*sizes)

    def sample(self, generator: np.random.Generator, count: int, size: int) -> Lists:
        """Return random histories, cut short so that their last `size` ids are a random window."""
        users = [self._known[n] for n in generator.choice(len(self._known), count, p=self._shares)]
        # Ends are drawn beyond the history too, or its first and last items would seldom be seen.
        ends = generator.integers(
            size // 2, [max(len(each), size) + size // 2 + 1 for each in users]
        )
        return [each[: max(end, size)] for each, end in zip(users, ends, strict=True)]

    def history(self, number: int) -> np.ndarray:
        """Return a user's ids before the held-out one, counting round all the users."""
        return self._known[number % len(self._known)]

    def most_popular(self, histories: Lists, excluded: Lists) -> np.ndarray:
        """Recommend what has been rated most."""
        ids = np.array(list(self._items))
        found = [ids[~np.isin(ids, each)][:TOP] for each in excluded]
        return np.array([np.pad(each, (0, TOP - len(each)), constant_values=-1) for each in found])

    def evaluate(self, recommend: Recommender) -> tuple[dict[str, float], list[int]]:
        """Return Hit@10 and NDCG@10 over all users, and the first one's items. Collective."""
        (rank, ranks), best, places = place_in_job(), list[int](), []
        for start in range(0, len(self._known), SERVING_BATCH * ranks):
            users = range(len(self._known))[start : start + SERVING_BATCH * ranks][rank::ranks]
            # A user may come back to an item, so the held-out one is never left out.
            own_items = (self._sequences[user].tolist() for user in users)
            seen = [set(earlier) - {last} for *earlier, last in own_items]
            found = recommend([self._known[user] for user in users], list(map(self._spent, seen)))
            for user, own, ids in zip(users, seen, found.tolist(), strict=True):
                # A hashed row stands for several items.
                items = [n for each in ids for n in self._items.get(each, ()) if n not in own][:TOP]
                target, best = self._sequences[user][-1], best or items
                places.append(items.index(target) + 1 if target in items else np.inf)
        everyone = np.concatenate(gather(places))
        metrics = {
            "hit@10": (everyone <= TOP).mean(),
            "ndcg@10": (1 / np.log2(everyone + 1)).mean(),
        }
        return {name: float(value) for name, value in metrics.items()}, best

    def describe(self, items: Sequence[int]) -> str:
        """Return the first user's recommendations as text."""
        names, user = self.data.item_names, self.data.user_ids[0]
        *_, latest, held_out = (names[item] for item in self._sequences[0])
        lines = [f"{place:3}. {names[item]}" for place, item in enumerate(items, 1)]
        title = f"recommendations for user {user}, after {latest}:"
        return "\n".join([title, *lines, f"The held-out item was {held_out}."])

    def save(
        self,
        path: Path,
        model: Any,
        optimizers: Any,
        step: int,
        generator: np.random.Generator,
    ) -> None:
        """Save a checkpoint, with all that a job needs to go on as if it had never stopped."""
        random = {"numpy": generator.bit_generator.state, "torch": torch.get_rng_state()}
        extras = {
            "step": step,
            "data": self._fingerprint(),
            "normalize": model.module.normalize,
            **random,
        }
        checkpoint.save(path, model, optimizers, extras=extras)

    def load(self, path: Path, model: Any, optimizers: Any) -> checkpoint.LoadResult:
        """Load a checkpoint, or raise if its model learned from other histories."""
        found = checkpoint.load(path, model, optimizers)
        if not isinstance(found.extras, dict) or found.extras.get("data") != self._fingerprint():
            raise DataError(
                f"{path} was trained on other histories; give the same --data and --seed"
            )
        model.module.normalize = found.extras.get("normalize", False)
        return found

    def resume(
        self, path: Path | None, model: Any, optimizers: Any, seed: int
    ) -> tuple[int, np.random.Generator]:
        """Load any checkpoint at `path`. Return the steps done, and this rank's generator."""
        rank, ranks = place_in_job()
        if not path or not checkpoint.exists(path):
            return 0, np.random.default_rng([seed, rank])
        found = self.load(path, model, optimizers)
        generator = np.random.default_rng([seed, rank, found.extras["step"]])
        if len(found.extras_by_rank) == ranks:
            generator.bit_generator.state = found.extras["numpy"]
            torch.set_rng_state(found.extras["torch"])
        return found.extras["step"], generator

    def _spent(self, seen: set[int]) -> np.ndarray:
        """Return the ids that stand for no item but those seen."""
        ids = set(self.ids[list(seen)].tolist())
        return np.array([each for each in ids if seen.issuperset(self._items[each])], np.int64)

    def _fingerprint(self) -> int:
        return zlib.crc32(
            np.concatenate([self.ids[s] for s in self._sequences]).astype("<i8").tobytes()
        )
