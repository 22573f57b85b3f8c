"""The next-item example on ratings whose ids are scattered: `python -m benchmarks.raw_ids FILE`."""

import argparse
import runpy
import tempfile
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from benchmarks.launch import print_table, run_example
from sharding import hash_ids

_EXAMPLE = Path(__file__).parents[1] / "examples" / "next_item.py"


def write_scattered(source: Path, target: Path) -> Tensor:
    """Write the ratings with item ids from all of int64, in the same order, and return the ids."""
    data = runpy.run_path(str(_EXAMPLE.with_name("ratings.py")))["read_histories"](source)
    ids = hash_ids(torch.from_numpy(data.item_ids), 2**63 - 1) - 2**62 << 1
    lines = (
        f"{user},{item},1,{time}\n"
        for user, sequence in zip(data.user_ids, data.sequences, strict=True)
        for time, item in enumerate(ids[sequence].tolist())
    )
    target.write_text("userId,movieId,rating,timestamp\n" + "".join(lines))
    return ids


def main() -> None:
    """Train each kind of table with each seed, and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="MovieLens ratings")
    parser.add_argument("--seeds", type=int, default=3, help="default 3")
    parser.add_argument(
        "--rows", type=int, default=20_480, help="without a vocabulary (default 20480)"
    )
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        ids = write_scattered(options.ratings, Path(name, "ratings.csv"))
        per_row = hash_ids(ids, options.rows).bincount()
        for kind in ("vocabulary", "dynamic", "hashed"):
            flags = [] if kind == "vocabulary" else [f"--{kind}", f"--rows={options.rows}"]
            # A vocabulary makes any ids dense, so that run is the plain demo.
            data = Path(name, "ratings.csv") if flags else options.ratings
            given = "next_item.py", f"--data={data}", *flags
            runs = [run_example(*given, f"--seed={seed}")["float"] for seed in range(options.seeds)]
            row = [kind, f"{options.rows if flags else len(ids):,}"]
            row.append(f"{int(per_row[per_row > 1].sum()) if kind == 'hashed' else 0:,}")
            for metric in ("hit@10", "ndcg@10"):
                values = [run[metric] for run in runs]
                row.append(f"{mean(values):.3f} ({min(values):.3f}-{max(values):.3f})")
            rows.append(row)
    print_table(["table", "rows", "items on shared rows", "Hit@10", "NDCG@10"], rows)


if __name__ == "__main__":
    main()
