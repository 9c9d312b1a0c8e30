import os

import pytest

pytest.register_assert_rewrite("packaged_trainers.runs")


class _NotInstalled(pytest.File):
    def collect(self):
        pytest.skip("needs the trainers' own packages: run ci/test-trainers")


def pytest_pycollect_makemodule(module_path, parent):
    return None if "DS_GRADFIX_TEST_TRAINERS" in os.environ else _NotInstalled.from_parent(parent, path=module_path)
