"""A float collection, its quantized form, and what every form of that must return."""

import copy

import torch

from planner import DataType
from quant import quantize_inference_model
from quant.codec import decode
from tests.sharding.test_parity import configs_for
from tests.support.models import assert_equal, outputs, tables
from tests.support.parity import build_collection, random_batch
from tests.support.plain import PlainTables

WIDTHS = (DataType.INT8, DataType.INT4, DataType.INT2, DataType.FP16)


class Case:
    """With no `width`, each table has another."""

    def __init__(self, kind, width, rank=0):
        self.kind, self.configs = kind, configs_for(kind)
        mixed = dict(zip("cabd", WIDTHS, strict=True))
        self.widths = {config.name: width or mixed[config.name] for config in self.configs}
        self.source = build_collection(self.configs, kind == "weighted")
        self.unsharded = self.quantize(copy.deepcopy(self.source))
        self.packed = tables(self.unsharded)
        values = {
            c.name: decode(self.packed[c.name], self.widths[c.name], c.embedding_dim)
            for c in self.configs
        }
        self.plain = PlainTables(self.configs, values, kind == "weighted")
        self.features = self.batch((5, 0, 3, 1)[rank], rank)
        self.check(self.unsharded)

    def quantize(self, model):
        return quantize_inference_model(model, per_table_weight_dtype=self.widths)

    def blank(self):
        """Return a quantized collection of the same shape, with other values."""
        return self.quantize(build_collection(self.configs, self.kind == "weighted"))

    def batch(self, size, seed):
        return random_batch(self.configs, size, 4, torch.Generator().manual_seed(seed))

    def check_output(self, output, features):
        compare = assert_equal if self.kind == "sequence" else torch.testing.assert_close
        compare({key: each.cpu() for key, each in outputs(output).items()}, self.plain(features))

    def check(self, model):
        self.check_output(model(self.features), self.features)
        assert_equal(tables(model), self.packed)
