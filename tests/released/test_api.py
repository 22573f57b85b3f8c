"""Programs written against the release keep working. Never edit `api.json` to make a test pass."""

import importlib
import json
import os
import re
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharding import CacheError
from sharding.optim import SGD
from tests.released import api
from tests.support.models import T, batch, cached, collection, shard, total, trainer
from tests.support.ranks import TIMEOUT_S, on_ranks

RELEASED = json.loads(Path(__file__).with_name("api.json").read_text())


def broken_calls(old, new):
    """Return why a call that suits the `old` parameters may not mean the same under the `new`."""

    def read(parts):
        """Return the positional names, each name's default or "", and the stars that take more."""
        defaults = dict(part.partition("=")[::2] for part in parts if part[0] != "*")
        end = next((index for index, part in enumerate(parts) if part[0] == "*"), len(parts))
        stars = {re.match(r"\*+", part)[0] for part in parts if re.match(r"\*+\w", part)}
        return list(defaults)[:end], defaults, stars

    (old_order, old_defaults, old_stars), (order, defaults, stars) = read(old), read(new)
    problems = [f"{each}args is gone" for each in old_stars - stars]
    if order[: None if "*" in old_stars else len(old_order)] != old_order:
        problems.append(f"the positional parameters were {old_order}, and are {order}")
    for name, default in old_defaults.items():
        if name not in defaults:
            problems.append(f"{name} is gone")
        elif default and defaults[name] != default:
            problems.append(f"the default of {name} was {default}, and is {defaults[name]}")
    added = [name for name in defaults if name not in old_defaults]
    return problems + [f"{name} is new and has no default" for name in added if not defaults[name]]


def broken_member(owner, name, released):
    if not api.has_member(owner, name):
        return ["it is gone"]
    if released == "attribute":
        return []
    member = getattr(owner, name)
    if isinstance(released, dict):
        return [] if member.value == released["value"] else [f"its value is {member.value!r}"]
    if not callable(member):
        return ["it cannot be called"]
    return broken_calls(released, api.describe_parameters(member))


def assert_none(problems):
    lines = [f"{name}: {problem}" for name, found in problems.items() for problem in found]
    assert not lines, "\n".join(lines)


@pytest.mark.parametrize("package", RELEASED["exports"])
def test_every_name_is_still_exported(package):
    assert set(RELEASED["exports"][package]) <= set(importlib.import_module(package).__all__)


@pytest.mark.parametrize("package", RELEASED["exports"])
def test_every_function_class_and_member_takes_the_same_calls(package):
    problems = {}
    for name, released in RELEASED["names"].items():
        if name.startswith(f"{package}:"):
            owner, _, member = name.partition(":")[2].rpartition(".")
            owner = (
                api.find(f"{package}:{owner}") if owner else __import__(package, fromlist=[member])
            )
            problems[name] = broken_member(owner, member, released)
    assert_none(problems)


def test_classes_keep_their_public_bases():
    problems = {
        name: [f"it is no {b}" for b in bases if not issubclass(api.find(name), api.find(b))]
        for name, bases in RELEASED["bases"].items()
    }
    assert_none(problems)


def test_returned_objects_keep_their_members():
    examples, problems = api.returned_objects(), {}
    for name, released in RELEASED["returned"].items():
        label, member = name.split(":")
        problems[name] = broken_member(examples[label][0], member, released)
    assert_none(problems)


@pytest.mark.parametrize("command", dict.fromkeys(name.split(":")[0] for name in RELEASED["flags"]))
def test_commands_take_the_same_flags(command):
    flags = {f"{command}:{name}": flag for name, flag in api.describe_flags(command).items()}
    for name, old in RELEASED["flags"].items():
        if name.startswith(f"{command}:"):
            new = flags.pop(name)
            assert (name, new["nargs"], new["default"]) == (name, old["nargs"], old["default"])
            assert new["required"] <= old["required"], name
            assert not new["choices"] or set(new["choices"]) >= set(old["choices"] or [None]), name
    subcommands = {re.sub(r"(--|argument ).*", "", name) for name in RELEASED["flags"]}
    added = [name for name in flags if re.sub(r"(--|argument ).*", "", name) in subcommands]
    assert not [name for name in added if flags[name]["required"]]


@on_ranks(2)
@pytest.mark.parametrize("variable", RELEASED["environment"]["variables"])
def test_environment_variables_are_still_read(rank, variable, tmp_path):
    # A path under a file is neither a back end, nor a size, nor a folder.
    (tmp_path / "file").touch()
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT_S))
    with (
        mock.patch.dict(os.environ, {variable: str(tmp_path / "file/nonsense")}),
        pytest.raises((ValueError, CacheError), match="file/nonsense"),
    ):
        shard(collection(T=T), cached("row_wise", 0.5), process_group=group)


@on_ranks(2)
def test_profiler_ranges_keep_their_names(rank):
    model, _ = trainer(collection(T=T), ["row_wise"], SGD, True, lr=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        total(model(batch(T=[[0, 7]]))).backward()
    assert set(RELEASED["environment"]["profiler ranges"]) <= {e.name for e in profile.events()}


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 c=2 * e=4 **more", True),
        ("b=1 a * c=2", False),
        ("a * b=1 c=2", False),
        ("a d=3 b=1 * c=2", False),
        ("a b=1", False),
        ("a b=2 * c=2", False),
        ("a b=1 * c", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_the_check_tells_additions_from_changes(new, is_compatible):
    assert (not broken_calls(["a", "b=1", "*", "c=2"], new.split())) == is_compatible
