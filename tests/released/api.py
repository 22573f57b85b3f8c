"""Describing the public API as JSON data.

`api.json` is this program's output for commit 3db8956. To record a later release beside it:

    PYTHONPATH=<checkout> python tests/released/api.py > tests/released/api-<version>.json
"""

import argparse
import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

import planner
import quant
import sharding

ROOT = Path(sharding.__file__).parents[1]
PACKAGES = [
    *("planner", "quant", "sharding", "sharding.calibration", "sharding.checkpoint"),
    *("sharding.dense", "sharding.interop", "sharding.optim"),
]
COMMANDS = [
    *("planner", "quant", "sharding", "sharding.calibration", "sharding.checkpoint"),
    *("examples/dlrm.py", "examples/hybrid_parallel.py", "examples/next_item.py"),
    *("examples/plan.py", "examples/serve_quantized.py"),
]
_PROTOCOLS = ("__getitem__", "__iter__", "__len__", "__contains__", "__enter__", "__exit__")


def find(name):
    """Return what a name such as "sharding.optim:SGD.step" stands for, as a user would get it."""
    module, _, path = name.partition(":")
    first, *rest = path.split(".")
    package = __import__(module, fromlist=[first])
    return functools.reduce(getattr, rest, getattr(package, first))


def describe_parameters(function):
    """Return a signature's parts as written, such as `["model", "*", "strict=True"]`."""
    parts = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={_describe_value(each.default)}"
        parts.append(stars + each.name + "/" * (each.kind is each.POSITIONAL_ONLY) + default)
    return parts


def _describe_value(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, tuple) and value:
        return f"({', '.join(map(_describe_value, value))})"
    return getattr(value, "__name__", None) or repr(value)


def describe_flags(command):
    """Return each argument of a module or a script, and of its subcommands."""

    def stop(parser, *_):
        raise SystemExit(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            if command.endswith(".py"):
                runpy.run_path(str(ROOT / command), run_name="__main__")
            else:
                importlib.import_module(f"{command}.__main__").main()
        except SystemExit as stopped:
            return _describe_parser(stopped.code, "")
    raise AssertionError(f"{command} read no arguments")


def _describe_parser(parser, prefix):
    flags, positions = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                flags |= _describe_parser(command, f"{prefix}{name} ")
        elif not isinstance(action, argparse._HelpAction):
            positions += not action.option_strings
            for name in action.option_strings or [f"argument {positions}"]:
                flags[prefix + name] = {
                    "nargs": action.nargs,
                    "default": _describe_value(action.default),
                    "required": action.required,
                    "choices": action.choices and list(action.choices),
                }
    return flags


def returned_objects():
    """Return examples of what public calls give, with the members that users read from each.

    Their classes are private, or set these members on the instance.
    """
    tables = {
        "bags": sharding.EmbeddingBagCollection([sharding.EmbeddingBagConfig(8, 4, "t")]),
        "rows": sharding.EmbeddingCollection([sharding.EmbeddingConfig(8, 4, "u")]),
    }
    report = quant.choose_widths(model := torch.nn.ModuleDict(tables), 2**20)
    constraints = {"t": planner.ParameterConstraints(cache_ratio=0.5)}
    topology = planner.Topology(1, "cpu", disk_cap=2**30)
    plan = planner.EmbeddingShardingPlanner(topology, constraints=constraints).plan(model)
    model = sharding.DistributedModelParallel(model, plan=plan)
    (cache,) = sharding.find_caches(model).values()
    stages = "forward input_dist lookup output_dist prefetch device output_dtype"
    batch = sharding.KeyedJaggedTensor(["u"], torch.tensor([1]), lengths=torch.tensor([1]))
    return {
        "model": (model, "module plan fused_optimizer"),
        "model.fused_optimizer": (model.fused_optimizer, "step zero_grad state_dict param_groups"),
        "sharded bags": (model.module.bags, f"{stages} embedding_bag_configs is_weighted"),
        "sharded rows": (model.module.rows, f"{stages} embedding_configs need_indices"),
        "input_dist()": (model.module.rows.input_dist(batch), "wait"),
        "plan[path][table]": (plan["bags"]["t"], "sharding_type is_replicated"),
        "plan.estimate": (plan.estimate, "memory_bytes rank_seconds"),
        "report.tables[0]": (report.tables[0], "rms_error relative_error"),
        "cache": (cache, "statistics warm_up flush"),
        "cache.statistics()": (cache.statistics(), "hit_rate"),
        "FreqAwareEmbeddingBag": (
            sharding.FreqAwareEmbeddingBag(8, 4),
            "weight num_embeddings embedding_dim mode padding_idx include_last_offset cache_ratio",
        ),
    }


def _is_ours(kind):
    return kind.__module__.partition(".")[0] in PACKAGES


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def _describe_member(owner, name):
    member = getattr(owner, name, None)
    if isinstance(member, enum.Enum) and isinstance(owner, enum.EnumType):
        return {"value": member.value}
    if inspect.isroutine(member) and name not in _PROTOCOLS:
        return describe_parameters(member)
    return "attribute"


def has_member(owner, name):
    """Whether an object, or the instances of a class, have a member."""
    return hasattr(owner, name) or name in _fields(owner)


def _describe_class(name, kind, public):
    bases = [
        public.get(base) if _is_ours(base) else f"{base.__module__}:{base.__name__}"
        for base in kind.__mro__[1:-1]
    ]
    bases = [base for base in bases if base and not base.startswith(("abc:", "typing:"))]
    members = _fields(kind) + [each for b in kind.__mro__ if _is_ours(b) for each in vars(b)]
    members = sorted({each for each in members if each[0] != "_" or each in _PROTOCOLS})
    is_built = not issubclass(kind, enum.Enum | BaseException)
    names = {name: describe_parameters(kind) if is_built else "attribute"}
    return bases, names | {f"{name}.{each}": _describe_member(kind, each) for each in members}


def _documented_imports():
    pages = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    programs = [block for page in pages for block in re.findall(r"(?s)```python\n(.*?)```", page)]
    programs += [path.read_text() for path in ROOT.glob("examples/*.py")]
    return {
        f"{node.module}:{alias.name}"
        for program in programs
        for node in ast.walk(ast.parse(program))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in PACKAGES
        for alias in node.names
    }


def describe_api():
    """Return the record of the library that is imported."""
    exports = {package: sorted(importlib.import_module(package).__all__) for package in PACKAGES}
    exported = [f"{package}:{name}" for package in PACKAGES for name in exports[package]]
    public = {find(name): name for name in reversed(exported)}
    names, bases = dict.fromkeys(sorted(_documented_imports() - set(exported)), "attribute"), {}
    for name in exported:
        if inspect.isclass(value := find(name)):
            bases[name], members = _describe_class(name, value, public)
            names |= members
        else:
            names[name] = describe_parameters(value)
    returned = {
        f"{label}:{member}": _describe_member(value, member)
        for label, (value, members) in returned_objects().items()
        for member in [*_fields(type(value)), *members.split()]
    }
    flags = {f"{c}:{flag}": v for c in COMMANDS for flag, v in describe_flags(c).items()}
    manual = " ".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    return {
        "exports": exports,
        "names": names,
        "bases": bases,
        "returned": returned,
        "flags": flags,
        "environment": {
            "variables": sorted(set(re.findall(r"SHARDWISE_[A-Z_]+", manual))),
            "profiler ranges": re.findall(r"`(shardwise\.[a-z]+)`", manual),
        },
    }


if __name__ == "__main__":
    sys.path.append(str(ROOT / "examples"))
    sections = [
        f" {json.dumps(title)}: {{\n"
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(v)}" for name, v in entries.items())
        for title, entries in describe_api().items()
    ]
    print("{\n" + "\n },\n".join(sections) + "\n }\n}")
