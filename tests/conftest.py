import contextlib
import os

import pytest

from ds_gradfix.verify import compiled_ops
from ds_gradfix.verify.ranks import RanksFailed

pytest_plugins = ["toy_framework", "command_support", "installs"]
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), default="cpu", help="where the shipped fixtures run")
    parser.addoption("--build-ops", action="store_true", help="compile DeepSpeed's ops for the fixtures that need them")


@pytest.fixture(scope="session", autouse=True)
def build_ops(request):
    with compiled_ops.allowed() if request.config.getoption("--build-ops") else contextlib.nullcontext():
        yield


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except RanksFailed as failure:
        item.add_report_section("call", "output of the ranks", failure.output[-8000:])
        raise
