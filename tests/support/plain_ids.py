"""The rules of a dynamic table as a Python dictionary. It shares no code with the library."""

import math
from collections import Counter, defaultdict
from functools import cache

import torch

BUCKET = 128
WORD = 2**64


def draw(key, counter):
    bits = ((counter + 1) * 0x9E3779B97F4A7C15 + key) % WORD
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % WORD
    return bits ^ bits >> 31


@cache
def bucket_of(value, capacity):
    """Return the number of an id's bucket, and its size."""
    buckets = max(capacity // BUCKET, 1)
    row = (draw(int.from_bytes(b"buckets"), value) >> 24) * capacity >> 40
    number = min(row // BUCKET, buckets - 1)
    return number, BUCKET if number + 1 < buckets else capacity - BUCKET * number


class PlainIds:
    """`held` has each id's last step and count, and `slots` the row that a test keeps for it."""

    def __init__(self, config, seed):
        self.config, self.capacity, self.seed, self.step = config, config.num_embeddings, seed, 0
        self.held, self.slots, self.counts = {}, {}, Counter()

    def admit(self, ids):
        """Take all ranks' ids of one training call, and return those that are new."""
        seen, waiting, admitted = Counter(ids), defaultdict(list), []
        threshold = math.ceil(self.config.dynamic.admit_probability * 2**53)
        for value, count in seen.items():
            if value in self.held:
                self.held[value] = self.step, self.held[value][1] + count
            elif draw(draw(self.seed, self.step) >> 1, value) >> 11 < threshold:
                waiting[bucket_of(value, self.capacity)].append(value)
        members = self._by_bucket()
        for bucket, values in waiting.items():
            free = bucket[1] - len(members[bucket])
            victims = [each for each in members[bucket] if self.held[each][0] < self.step]
            for value in sorted(values, key=lambda each: (-seen[each], each)):
                if not free and not victims:
                    self.counts["refused"] += 1
                    continue
                if free:
                    free -= 1
                else:
                    self._drop(victims.pop(0), "evicted")
                self.held[value] = self.step, seen[value]
                admitted.append(value)
        self.counts["admitted"] += len(admitted)
        return admitted

    def end_step(self):
        self.step += 1
        ttl = self.config.dynamic.ttl_steps or math.inf
        for value in [each for each, (last, _) in self.held.items() if self.step - last > ttl]:
            self._drop(value, "expired")

    def resize(self, capacity):
        """Keep the most recent ids of each bucket, and return how many others there were."""
        self.capacity, before = capacity, len(self.held)
        for (_, size), members in self._by_bucket().items():
            for value in members[:-size]:
                self._drop(value, "dropped")
        return before - len(self.held)

    def first_row(self, value):
        dim, low = self.config.embedding_dim, self.config.get_weight_init_min()
        draws = [draw(self.seed, draw(self.seed, value) * dim + c) >> 40 for c in range(dim)]
        row = torch.tensor(draws, dtype=torch.float32) * 2.0**-24
        row = row * (self.config.get_weight_init_max() - low) + low
        kinds = {"FP16": torch.float16, "BF16": torch.bfloat16}
        return row.to(kinds.get(self.config.data_type.name, torch.float32)).float()

    def _by_bucket(self):
        """Return each bucket's ids, in the order of eviction."""
        members = defaultdict(list)
        for value in sorted(self.held, key=lambda each: (*self.held[each], each)):
            members[bucket_of(value, self.capacity)].append(value)
        return members

    def _drop(self, value, why):
        del self.held[value]
        self.slots.pop(value, None)
        self.counts[why] += 1
