import pytest
import torch

from tests.support.ranks import close_groups


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=60, help="draws of each property test")


@pytest.fixture(scope="session", autouse=True)
def _worker_processes():
    yield
    close_groups()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
