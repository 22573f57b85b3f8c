"""Quantized tables for serving, sharded by the same plans and stages as float ones."""

from quant.budget import choose_widths
from quant.checkpoints import quantize_checkpoint, saved_widths
from quant.modules import QuantEmbeddingBagCollection, QuantEmbeddingCollection
from quant.quantize import quantize_inference_model
from quant.report import QuantReport
from quant.serving import shard_quant_model

__all__ = [
    "QuantEmbeddingBagCollection",
    "QuantEmbeddingCollection",
    "QuantReport",
    "choose_widths",
    "quantize_checkpoint",
    "quantize_inference_model",
    "saved_widths",
    "shard_quant_model",
]
