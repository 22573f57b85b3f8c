"""Jagged batches. They do not check their data: the collection that reads them does."""

from sharding.base.jagged.equality import jt_is_equal, kjt_is_equal
from sharding.base.jagged.keyed import KeyedJaggedTensor
from sharding.base.jagged.tensor import JaggedTensor, is_jagged, select_lists

__all__ = [
    "JaggedTensor",
    "KeyedJaggedTensor",
    "is_jagged",
    "jt_is_equal",
    "kjt_is_equal",
    "select_lists",
]
