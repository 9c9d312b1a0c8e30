import os

import pytest

pytest_plugins = ["toy_framework"]
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), default="cpu", help="where the shipped fixtures run")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")
