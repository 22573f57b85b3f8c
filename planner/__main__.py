"""Plan the tables that a JSON or CSV file lists, and print the plan."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from planner.arguments import argument_type, one_line_errors, parse_bytes, path_argument
from planner.planning import EmbeddingShardingPlanner
from planner.plot import check_plot_path
from planner.spec.errors import PlannerError
from planner.spec.numerals import parse_whole
from planner.spec.profiles import Profile, default_profile
from planner.spec.table_files import read_tables
from planner.spec.topology import Topology

_GPUS_A_HOST = 8


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. A mistake in the input ends it with one line and status 1."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with one_line_errors(PlannerError):
        _run(options)


def _run(options: argparse.Namespace) -> None:
    taken = [Path(path).resolve() for path in (options.tables, options.profile) if path]
    for path in filter(None, (options.out, options.plot)):
        if path.resolve() in taken or path.is_dir():
            raise PlannerError(f"{path} is a folder, an input or the other output; name another")
        taken.append(path.resolve())
    if options.plot:
        check_plot_path(options.plot)
    profile = Profile.load(options.profile) if options.profile else None
    device = options.device or (profile or default_profile("cuda")).compute_device
    ranks, host_size = options.world_size, options.local_world_size
    if host_size is None and device == "cuda" and ranks % _GPUS_A_HOST == 0:
        host_size = _GPUS_A_HOST
    memory = options.memory[0] if len(options.memory) == 1 else options.memory
    topology = Topology(ranks, device, local_world_size=host_size).with_memory(
        memory, options.slow_tier
    )
    planner = EmbeddingShardingPlanner(
        topology,
        options.batch_size,
        profile=profile,
        optimizer=options.optimizer,
        training=not options.inference,
        reserve=options.reserve,
        dense_bytes=options.dense,
        replicas=options.replicas,
    )
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        tables = read_tables(options.tables)
    for note in dict.fromkeys(str(note.message) for note in notes):
        print(f"note: {note}", file=sys.stderr)
    plan = planner.plan(tables)
    for path in filter(None, (options.out, options.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if options.out:
        options.out.write_text(plan.to_json() + "\n", encoding="utf-8")
    if options.plot:
        plan.plot(options.plot)
    print(f"{len(tables):,} tables on {ranks:,} {device} ranks, {topology.host_size} a host\n")
    print(plan, flush=True)


def _parser() -> argparse.ArgumentParser:
    whole, size = argument_type(parse_whole), argument_type(parse_bytes)
    sizes = argument_type(lambda text: [parse_bytes(part) for part in text.split(",")])
    parser = argparse.ArgumentParser(prog="python -m planner", description=__doc__)
    add = parser.add_argument
    add(
        "tables",
        type=path_argument,
        metavar="TABLES",
        help="fields: name, rows, dim, pooling, count, ...",
    )
    add("--world-size", type=whole, required=True, metavar="N", help="the number of ranks")
    add(
        "--memory", type=sizes, required=True, metavar="SIZE", help="a rank, or a list: 80GiB,40GiB"
    )
    add("--slow-tier", type=size, metavar="SIZE", help="room a rank for tables behind caches")
    add("--batch-size", type=whole, metavar="N", help="samples a rank (default 512)")
    add("--device", choices=["cuda", "cpu"], help="default: the profile's, or cuda")
    add(
        "--local-world-size", type=whole, metavar="N", help="ranks a host (default: 8 GPUs, or all)"
    )
    groups = argument_type(lambda text: "auto" if text.lower() == "auto" else parse_whole(text))
    add("--replicas", type=groups, default=1, metavar="N|auto", help="groups that hold all tables")
    add("--profile", metavar="NAME|FILE", help="cpu, a100, h100, or a file from calibration")
    add(
        "--optimizer",
        metavar="NAME",
        help="SGD, Adagrad, Adam, PartialRowWiseAdam or RowWiseAdagrad (default)",
    )
    add("--inference", action="store_true", help="plan for forward passes alone")
    add("--reserve", type=float, default=0.15, help="the share of memory left free (default 0.15)")
    add("--dense", type=size, metavar="SIZE", help="what the dense part takes on each rank")
    add("--out", type=path_argument, metavar="FILE", help="write the plan as JSON")
    add("--plot", type=path_argument, metavar="FILE", help="draw the plan: .png, .svg or .pdf")
    return parser


if __name__ == "__main__":
    main()
