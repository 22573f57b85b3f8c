"""Reading TorchRec's sharders and topology by duck typing, so that it is never imported."""

from collections.abc import Mapping, Sequence
from typing import Any

from planner.spec.errors import PlannerError
from planner.spec.options import USE_WIRE_DTYPE, refuse_options
from planner.spec.topology import Topology

_FUSED_OPTIMIZERS = {
    **dict.fromkeys(["sgd", "exact_sgd"], "SGD"),
    **dict.fromkeys(["row_wise_adagrad", "exact_row_wise_adagrad"], "RowWiseAdagrad"),
    "exact_adagrad": "Adagrad",
    "adam": "Adam",
    "partial_row_wise_adam": "PartialRowWiseAdam",
}
# Any of these asks for an optimizer. The other options, such as a cache's, do not.
_SGD_OPTIONS = {
    *("optimizer", "learning_rate", "lr", "weight_decay", "weight_decay_mode", "maximize"),
    *("momentum", "dampening", "nesterov", "eps", "betas", "beta1", "beta2", "stochastic_rounding"),
}


def is_torchrec(value: object, *names: str) -> bool:
    """Whether a value is of one of TorchRec's classes with these names, or with any."""
    return any(
        kind.__module__.startswith("torchrec.") and (not names or kind.__name__ in names)
        for kind in type(value).__mro__
    )


def fused_params(sharders: Sequence[Any] | None, *, pooled: bool) -> dict[str, Any]:
    """Return what sharders, ours or TorchRec's, ask for one kind of collection."""
    if not isinstance(sharders, list | tuple | None):
        raise PlannerError(f"sharders must be a list, got {type(sharders).__name__}")
    wanted = "EmbeddingBagCollectionSharder" if pooled else "EmbeddingCollectionSharder"
    found: dict[str, Any] = {}
    for sharder in sharders or ():
        kinds, subject = type(sharder).__mro__, type(sharder).__name__
        known = [k.__name__ for k in kinds if k.__module__.startswith(("torchrec.", "sharding."))]
        if not any(name.endswith("Sharder") for name in known):
            raise PlannerError(f"sharders must be such as {wanted}(), got {subject}")
        if wanted not in known:
            found = _merged(found, _params_within(sharder, known, pooled=pooled), subject)
            continue
        added = [k for k in kinds if k.__name__ not in known]
        for method in ("sharding_types", "compute_kernels", "shardable_parameters", "shard"):
            if any(method in vars(kind) for kind in added):
                raise PlannerError(
                    f"{subject} overrides {method}, which would be ignored; use {wanted}, and "
                    f"limit the layouts with ParameterConstraints"
                )
        codecs = getattr(sharder, "qcomm_codecs_registry", None) or None
        refuse_options(
            subject, {"qcomm_codecs_registry": codecs}, {"qcomm_codecs_registry": USE_WIRE_DTYPE}
        )
        found = _merged(found, sharder.fused_params or {}, subject)
    return found


def _params_within(sharder: Any, kinds: Sequence[str], *, pooled: bool) -> Mapping[str, Any]:
    """Return what a sharder of some other module asks for the collection inside that module."""
    inner = [each for each in vars(sharder).values() if is_torchrec(each, "BaseEmbeddingSharder")]
    is_elsewhere = {"EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder"} & set(kinds)
    if not (inner or is_elsewhere or "Quant" in kinds[0]):
        params = getattr(sharder, "fused_params", None) or None
        way_out = "give them to EmbeddingBagCollectionSharder or EmbeddingCollectionSharder"
        refuse_options(kinds[0], {"fused_params": params}, {"fused_params": way_out})
    return fused_params(inner, pooled=pooled)


def _merged(found: dict[str, Any], params: Mapping[str, Any], subject: str) -> dict[str, Any]:
    if found and params and found != params:
        raise PlannerError(
            f"{subject} has other fused_params than an earlier sharder for the same kind of "
            f"collection; give each collection its own with apply_optimizer_in_backward"
        )
    return found or dict(params)


def fused_optimizer_name(params: Mapping[str, Any]) -> str | None:
    """Return the optimizer that `fused_params` ask for. Its options alone ask for SGD."""
    if _SGD_OPTIONS.isdisjoint(params):
        return None
    given = params.get("optimizer", "sgd")
    if isinstance(given, type):
        return given.__name__
    value = str(getattr(given, "value", given))
    if value not in _FUSED_OPTIMIZERS and value not in _FUSED_OPTIMIZERS.values():
        raise PlannerError(
            f"fused_params do not support optimizer={value!r}; the choices are "
            f"{list(_FUSED_OPTIMIZERS)}"
        )
    return _FUSED_OPTIMIZERS.get(value, value)


def read_topology(theirs: Any) -> Topology:
    """Return the ranks and device memory of TorchRec's topology. Its speeds are not read."""
    topology = Topology(
        theirs.world_size, theirs.compute_device, local_world_size=theirs.local_world_size
    )
    memory = "hbm" if topology.compute_device == "cuda" else "ddr"
    return topology.with_memory([getattr(each.storage, memory) for each in theirs.devices])
