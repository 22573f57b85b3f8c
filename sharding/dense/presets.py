"""Ready specs for transformer blocks."""

from glob import escape

from torch import nn

from sharding.dense.meshes import BATCH_AXES
from sharding.dense.specs import Axes, PartitionSpec, Specs, find_paths


def transformer_specs(
    model: nn.Module,
    *,
    feed_forward: str | None = None,
    attention: str | None = None,
    batch_axes: Axes = BATCH_AXES,
    seq_axes: Axes = "seq",
    fsdp_axes: Axes = "fsdp",
    tp_axes: Axes = "model",
) -> Specs:
    """Return specs that split each block's weights both ways, and its results by feature.

    A block's last `nn.Linear` child is split over `tp_axes` by input feature and the others by
    output feature, so that what lies between them needs no exchange. Results are
    `[batch, length, features]`.

    Args:
        feed_forward: The path pattern of the feed-forward blocks.
        attention: That of the attention blocks, whose heads must divide by the size of `tp_axes`.
    """
    patterns = [pattern for pattern in (feed_forward, attention) if pattern is not None]
    if not patterns:
        raise ValueError("name the blocks by a pattern, as in feed_forward='blocks.*.ffn'")
    modules, params, outputs = dict(model.named_modules()), {}, {}
    for path in (path for each in patterns for path in find_paths(each, modules, "module")):
        children = modules[path].named_children()
        linears = [f"{path}.{n}".lstrip(".") for n, each in children if isinstance(each, nn.Linear)]
        if len(linears) < 2:
            raise ValueError(
                f"{type(modules[path]).__name__} at {path!r} has {len(linears)} nn.Linear among "
                f"its children, and the preset needs at least 2; build its projections from "
                f"nn.Linear, or leave it out"
            )
        for linear in linears:
            axes = (fsdp_axes, tp_axes) if linear == linears[-1] else (tp_axes, fsdp_axes)
            params[escape(linear)] = PartitionSpec(*axes)
            outputs[escape(linear)] = PartitionSpec(batch_axes, seq_axes, tp_axes)
    return Specs(params, outputs)
