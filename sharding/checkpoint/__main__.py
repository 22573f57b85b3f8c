"""Inspect, verify and convert checkpoints, with no model and no process group."""

import argparse
import reprlib
from collections.abc import Sequence
from pathlib import Path

from planner import ShardingPlan
from planner.spec.errors import format_bytes
from sharding.checkpoint.manifest import FORMAT_VERSION, Stored, format_layout
from sharding.checkpoint.reading import Checkpoint
from sharding.checkpoint.rewriting import find_damage, write_for_plan, write_single_file
from sharding.checkpoint.terminal import one_line_errors, print_table, progress_bar
from sharding.checkpoint.values import decode_value


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. The exit status is 1 if it fails or finds damage."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.run is _convert:
        if (options.out.suffix == ".safetensors") == bool(options.plan):
            parser.error("OUT must be a .safetensors file, or a folder together with --plan")
        if options.plan and options.optimizer:
            parser.error("--optimizer is for one file; a checkpoint keeps its optimizer state")
    with one_line_errors(), Checkpoint(options.checkpoint) as checkpoint:
        options.run(checkpoint, options)


def _inspect(checkpoint: Checkpoint, _: argparse.Namespace) -> None:
    manifest = checkpoint.manifest
    print(f"{checkpoint.folder}: format {FORMAT_VERSION}, {_summary(checkpoint)}\n")
    rows = [
        [str(key), format_layout(each.dtype, each.shape, []), format_bytes(each.nbytes), _cut(each)]
        for key, each in manifest.tensors.items()
    ]
    rows += [[str(k), reprlib.repr(decode_value(v)), "", ""] for k, v in manifest.values.items()]
    print_table(["name", "type and shape", "size", "stored as"], rows)
    for kind, options, params in manifest.groups:
        settings = ", ".join(f"{name}={value}" for name, value in decode_value(options).items())
        print(f"\n{kind} on {len(params):,} parameter(s): {settings}")
    if (extras := decode_value(manifest.extras[manifest.extras_by_rank[0]])) is not None:
        print(f"\nextras{' of rank 0' * (len(manifest.extras) > 1)}: {reprlib.repr(extras)}")


def _cut(stored: Stored) -> str:
    if len(stored.chunks) <= 1:
        return "whole"
    axes = [
        ("rows", "columns")[axis] if len(stored.shape) <= 2 else f"dim {axis}"
        for axis, size in enumerate(stored.shape)
        if any(len(chunk.box[axis]) < size for chunk in stored.chunks)
    ]
    return f"{len(stored.chunks):,} parts, by {' and '.join(axes)}"


def _summary(checkpoint: Checkpoint) -> str:
    manifest = checkpoint.manifest
    size = format_bytes(sum(facts.nbytes for facts in manifest.files.values()))
    return f"{len(manifest.tensors):,} tensors, {size} in {len(manifest.files):,} file(s)"


def _verify(checkpoint: Checkpoint, _: argparse.Namespace) -> None:
    with progress_bar("verifying") as progress:
        damage = find_damage(checkpoint, progress)
    if damage:
        raise SystemExit("\n".join(f"error: {message}" for message in damage))
    print(f"{checkpoint.folder} is whole: {_summary(checkpoint)}")


def _convert(checkpoint: Checkpoint, options: argparse.Namespace) -> None:
    manifest = checkpoint.manifest
    if options.plan:
        try:
            plan = ShardingPlan.from_json(options.plan.read_bytes())
        except ValueError as error:
            raise ValueError(f"{options.plan}: {error}") from error
        with progress_bar("converting") as progress:
            write_for_plan(checkpoint, options.out, plan, progress)
        with Checkpoint(options.out) as written:
            print(f"wrote {options.out}: {_summary(written)}")
        return
    keys = [key for key in manifest.tensors if options.optimizer or not key.state]
    with progress_bar("converting") as progress:
        write_single_file(checkpoint, options.out, keys, progress)
    print(f"wrote {options.out}: {len(keys):,} tensors, {format_bytes(options.out.stat().st_size)}")
    left_out = [str(key) for key in manifest.values if not key.state]
    if manifest.groups:
        left_out.append("optimizer " + ("options and steps" if options.optimizer else "state"))
    left_out += ["extras"] * (manifest.extras != [None])
    if left_out:
        print(f"left out: {', '.join(left_out)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sharding.checkpoint", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, text in (
        ("inspect", _inspect, "list the tensors, optimizers and extras, from the manifest alone"),
        ("verify", _verify, "read every byte and check its digest"),
        ("convert", _convert, "write it again for another plan, or as one safetensors file"),
    ):
        command = commands.add_parser(name, help=text, description=text)
        command.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
        command.set_defaults(run=run)
    add = command.add_argument
    add("out", type=Path, metavar="OUT", help="a .safetensors file, or with --plan a folder")
    add("--plan", type=Path, metavar="FILE", help="JSON from plan.to_json()")
    add("--optimizer", action="store_true", help="put the optimizer's tensors in the file too")
    return parser


if __name__ == "__main__":
    main()
