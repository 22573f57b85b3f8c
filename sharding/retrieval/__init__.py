"""A table as a model's output layer: its best rows for a query, and the loss that trains them."""

from sharding.retrieval.search import top_k
from sharding.retrieval.softmax import softmax_loss

__all__ = ["softmax_loss", "top_k"]
