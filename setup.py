from pathlib import Path

from setuptools import find_packages, setup

PACKAGES = ("planner", "sharding", "quant")

setup(
    name="shardwise",
    version="0.1.0",
    description="Sharded embedding tables for PyTorch: the plan changes speed, never the result",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    license_files=["LICENSE"],
    packages=find_packages(include=[*PACKAGES, *(f"{name}.*" for name in PACKAGES)]),
    package_data={name: ["py.typed"] for name in PACKAGES},
    python_requires=">=3.11",
    install_requires=[
        "torch>=2.11",
        "filelock",
        "fsspec",
        "numpy>=2",
        "numba>=0.60",
        "rich>=13",
        "scipy>=1.13",
        "xxhash>=3",
    ],
    extras_require={
        # The builds of FBGEMM that go with this torch, for running TorchRec beside shardwise.
        "cpu": ["torch==2.13.*", "fbgemm-gpu-cpu==1.8.*"],
        "lightning": ["lightning>=2.6,<3"],
        "accelerate": ["accelerate>=1.16,<2"],
        "s3": ["s3fs"],
        "parquet": ["pyarrow"],
        "plot": ["matplotlib>=3.8"],
        "cuda": ["torch==2.13.*", "fbgemm-gpu==1.8.*"],
    },
)
