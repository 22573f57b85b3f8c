"""Putting other modules in the place of a model's collections."""

from collections.abc import Mapping

from torch import nn

from planner.spec.discovery import is_collection, is_managed


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Replace modules wherever `model` holds them. Return `model`, or its own replacement."""
    # A wrapper's `modules()` begins at the model that it wraps.
    for parent in [model, *model.modules()]:
        # `named_children` would skip a second name for the same child.
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                parent.add_module(name, replacements[child])
    return replacements.get(model, model)


def refuse_aliases(model: nn.Module, collections: Mapping[str, nn.Module]) -> None:
    """Raise for a reference that would go on reading the unsharded tables."""
    paths = {
        id(part): path
        for path, each in collections.items()
        for part in (*each.modules(), *each.parameters())
    }
    for path, module in model.named_modules():
        if id(module) in paths:
            continue
        held = {name: [child] for name, child in module.named_children()}
        held = {
            name: own
            for name, own in held.items()
            if not is_collection(own[0]) and not is_managed(own[0])
        }
        for name, value in vars(module).items():
            if name != "_modules" and isinstance(value, list | tuple | dict):
                held[name] = list(value.values() if isinstance(value, dict) else value)
        for name, parts in held.items():
            if found := [paths[id(part)] for part in parts if id(part) in paths]:
                raise ValueError(
                    f"{f'{path}.{name}'.lstrip('.')!r} refers to collection {found[0]!r} or a part "
                    f"of it, and would keep the unsharded tables; hold only whole collections, as "
                    f"attributes or in an nn.ModuleList or nn.ModuleDict"
                )
