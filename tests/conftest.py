import os

import pytest
import torch

from tests.support.ranks import close_groups

# Triton reads this when it is imported, here and in every worker.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=60, help="draws of each property test")
    parser.addoption("--exhaustive", action="store_true", help="cross every option for Triton")


@pytest.fixture(scope="session", autouse=True)
def _worker_processes():
    yield
    close_groups()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
