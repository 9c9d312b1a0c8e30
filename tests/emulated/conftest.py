import pytest
from stand_ins import emulated_cuda


class _NotOnTheEmulator(pytest.File):
    def collect(self):
        pytest.skip("needs the emulated cuda device: run ci/test-emulated")


def pytest_pycollect_makemodule(module_path, parent):
    return None if emulated_cuda.is_on() else _NotOnTheEmulator.from_parent(parent, path=module_path)
