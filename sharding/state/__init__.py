"""Tensors that are spread over ranks, as state dicts, checkpoints and resharding see them."""
