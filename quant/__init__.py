"""Quantized tables for serving, sharded by the same plans and stages as float ones."""

from quant import modules as _modules
from quant.budget import choose_widths
from quant.checkpoints import quantize_checkpoint, saved_widths
from quant.export import use_kernels_in_export
from quant.modules import QuantEmbeddingBagCollection, QuantEmbeddingCollection
from quant.quantize import quantize_inference_model
from quant.report import QuantReport
from quant.serving import shard_quant_model
from sharding.base.pickle_aliases import alias_module as _alias_module

__all__ = [
    "QuantEmbeddingBagCollection",
    "QuantEmbeddingCollection",
    "QuantReport",
    "choose_widths",
    "quantize_checkpoint",
    "quantize_inference_model",
    "saved_widths",
    "shard_quant_model",
    "use_kernels_in_export",
]

# Pickled models from release 0.1.0 name this.
_alias_module("quant.store", _modules, QuantizedStore=_modules.QuantizedShard)
