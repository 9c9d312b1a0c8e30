"""Tasks run side by side, and none outlives the call."""

import functools
import os
import subprocess
import tempfile
import time

import pytest
from support import assert_ends

from ds_gradfix.verify.workers import OutOfTime, WorkerFailed, in_a_worker, side_by_side


def test_tasks_overlap(tmp_path):
    def meet(own, other):
        (tmp_path / own).touch()
        while not (tmp_path / other).exists():
            time.sleep(0.01)
        return other

    results, tasks = {}, {own: functools.partial(meet, own, other) for own, other in ("ab", "ba")}
    side_by_side(tasks, 2, results.__setitem__, time.monotonic() + 60)
    assert results == {"a": "b", "b": "a"}


@pytest.mark.parametrize(("task", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(7), "code 7")])
def test_a_task_that_fails_says_why(task, cause):
    with pytest.raises(WorkerFailed, match=cause):
        in_a_worker(task)


def test_the_deadline_ends_a_task_with_its_children_and_its_files(tmp_path):
    def task():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / "left").write_text(f"{child.pid} {tempfile.mkdtemp()}")
        child.wait()

    with pytest.raises(OutOfTime):
        side_by_side({"slow": task}, 1, pytest.fail, time.monotonic() + 3)
    pid, folder = (tmp_path / "left").read_text().split()
    assert not os.path.exists(folder)
    assert_ends(int(pid))
