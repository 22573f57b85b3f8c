"""CUDA kernels, in Triton. With `TRITON_INTERPRET=1` the same kernels run on CPU tensors."""

from sharding.kernels.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
