"""Keeping pickles loadable when a class moves. A pickle names each class by its module."""

import sys
from types import ModuleType


def alias_module(old_name: str, module: ModuleType, **renamed: object) -> None:
    """Make a module's members importable from where they were, and `renamed` ones as they were."""
    alias = sys.modules[old_name] = ModuleType(old_name)
    vars(alias).update({name: each for name, each in vars(module).items() if name[:2] != "__"})
    vars(alias).update(renamed)
    package = old_name.rpartition(".")[0]
    sys.modules.setdefault(package, ModuleType(package))
