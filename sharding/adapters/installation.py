"""What is installed beside the library, and whether it works."""

import importlib
import importlib.util
import os
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

_FBGEMM_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}


def version_of_package(name: str) -> str | None:
    """Return an installed distribution's version, without importing it."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def fbgemm_problem() -> str | None:
    """Return why an installed FBGEMM cannot be imported, and the mend, if that is so."""
    try:
        importlib.import_module("fbgemm_gpu")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "fbgemm_gpu":
            return None
        build = "fbgemm-gpu" if torch.cuda.is_available() else "fbgemm-gpu-cpu"
        wanted = f"=={series}.*" if (series := _fbgemm_series()) else ""
        return (
            f"FBGEMM is installed but cannot load ({str(error).strip()[:200]}). shardwise runs "
            f"without it, but TorchRec will not. To mend it: pip uninstall fbgemm-gpu "
            f"fbgemm-gpu-cpu, then pip install '{build}{wanted}'"
        )
    return None


@cache
def warn_of_broken_fbgemm() -> None:
    """Warn once a host. A FBGEMM that suits torch and the machine is spared its slow import."""
    if os.environ.get("LOCAL_RANK", "0") == "0" and _is_suspect() and (problem := fbgemm_problem()):
        warnings.warn(problem, stacklevel=3)


def _fbgemm_series() -> str | None:
    return _FBGEMM_FOR_TORCH.get(".".join(torch.__version__.split(".")[:2]))


def _is_suspect() -> bool:
    try:
        spec = importlib.util.find_spec("fbgemm_gpu")
    except ValueError:
        return False
    if spec is None or spec.origin is None:
        return False
    folder = Path(spec.origin).parents[1]
    builds = [each.name for each in folder.glob("fbgemm_gpu*.dist-info")]
    names = ["fbgemm_gpu_cpu", *["fbgemm_gpu"] * torch.cuda.is_available()]
    suited = tuple(f"{name}-{_fbgemm_series()}." for name in names)
    return len(builds) != 1 or not builds[0].startswith(suited)
