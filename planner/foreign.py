"""Reading TorchRec's options, sharders and values by duck typing, so that it is never imported."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar

from planner.errors import PlannerError

T = TypeVar("T")
IGNORED = ""
FEATURE_OMITTED = "leave it out"
USE_WIRE_DTYPE = "give DistributedModelParallel wire_dtype=torch.bfloat16 or torch.float16"

_FUSED_OPTIMIZERS = {
    **dict.fromkeys(["sgd", "exact_sgd"], "SGD"),
    **dict.fromkeys(["row_wise_adagrad", "exact_row_wise_adagrad"], "RowWiseAdagrad"),
    "exact_adagrad": "Adagrad",
    "adam": "Adam",
}
# These say how rows are stored and updated, which is ours to choose. The others say where.
_PLAIN_KERNELS = ("fused", "dense", "quant")


def is_torchrec(value: object, *names: str) -> bool:
    """Whether a value is of one of TorchRec's classes with these names, or with any."""
    return any(
        kind.__module__.startswith("torchrec.") and (not names or kind.__name__ in names)
        for kind in type(value).__mro__
    )


def refuse_options(subject: str, given: Mapping[str, Any], ways_out: Mapping[str, str]) -> None:
    """Raise for the first of TorchRec's options that is set, unless its way out is `IGNORED`."""
    for name, value in given.items():
        way_out = ways_out.get(name, FEATURE_OMITTED)
        if name in ("compute_kernel", "compute_kernels") and value is not None:
            kernels = value if isinstance(value, list | tuple) else [value]
            if any(getattr(each, "value", each) in _PLAIN_KERNELS for each in kernels):
                continue
        if way_out != IGNORED and value is not None and value is not False:
            raise PlannerError(f"{subject} does not support {name}={value!r:.80}; {way_out}")


def torchrec_options(order: str = "", /, **ways_out: str) -> Callable[[T], T]:
    """Let a function or class take TorchRec's keywords, to ignore them or refuse them by name.

    Args:
        order: The names of the arguments that TorchRec takes by position, after the target's own.
    """

    def decorate(target: Any) -> Any:
        function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]

        parameters = inspect.signature(function).parameters.values()
        own, later = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters), order.split()

        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if own < len(args) <= own + len(later):
                args, kwargs = (
                    args[:own],
                    dict(**dict(zip(later, args[own:], strict=False)), **kwargs),
                )
            theirs = {name: kwargs.pop(name) for name in ways_out if name in kwargs}
            refuse_options(target.__name__, theirs, ways_out)
            return function(*args, **kwargs)

        if not isinstance(target, type):
            return checked
        target.__init__ = checked  # type: ignore[misc]
        return target

    return decorate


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
    """Return the optimizer that `fused_params` ask for. Options alone ask for SGD."""
    if not params:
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
