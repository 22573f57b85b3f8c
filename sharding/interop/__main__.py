"""Run an unedited TorchRec program on shardwise: `torchrun -m sharding.interop train.py ARGS`."""

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from sharding.adapters.installation import fbgemm_problem


def main() -> None:
    """Put shardwise in TorchRec's place, and run the program as `__main__`."""
    parser = argparse.ArgumentParser(prog="python -m sharding.interop", description=__doc__)
    parser.add_argument(
        "-m", "--module", action="store_true", help="the program is a module's name"
    )
    parser.add_argument("program", help="the Python file to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own arguments")
    options = parser.parse_args()
    if not options.module and not Path(options.program).exists():
        parser.error(f"there is no file {options.program!r}; for a module, put -m before its name")
    if importlib.util.find_spec("torchrec") is None:
        parser.error("TorchRec is not installed; docs/torchrec.md says how to install it")
    if problem := fbgemm_problem():
        parser.error(problem)
    from sharding.interop.substitution import substitute

    substitute()
    if os.environ.get("RANK", "0") == "0":
        print(
            "shardwise: running in place of TorchRec's DistributedModelParallel and "
            "TrainPipelineSparseDist",
            file=sys.stderr,
        )
    # argparse drops a "--" from the remainder.
    sys.argv = sys.argv[sys.argv.index(options.program, 1) :]
    if options.module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path[:1] = [str(Path(options.program).resolve().parent)]
        runpy.run_path(os.path.abspath(options.program), run_name="__main__")


if __name__ == "__main__":
    main()
