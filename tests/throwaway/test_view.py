"""What a command under `ds-gradfix check` sees of the file system, and that nothing of it lands. No job trains here."""

import json
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from command_support import ORDINARY_ID, wait_until

from ds_gradfix.throwaway import linux

HAVOC = """set -e
echo new > out/metrics.json; echo more >> out/log; rm -r out/best; mkdir out/best; ln -s log out/latest
mv out/log out/log.1; chmod 600 out/metrics.json; touch done ~/.deepspeed_env $TMPDIR/file
mkdir closed; ln -s $PWD/out/untouched closed/link; chmod 500 closed
cat out/metrics.json out/log.1; ls out/best"""


def with_results(user):
    for name in ("out/metrics.json", "out/log", "out/best/model.onnx", "out/untouched"):
        user.write(name, "old\n")
    return user.files()


def test_the_job_sees_its_changes_and_none_lands(anyone):
    before = with_results(anyone)
    assert anyone.check_shell(HAVOC)["output"] == ["new", "old", "more"]
    assert anyone.files() == before


def test_the_second_run_cannot_see_the_first(anyone):
    done = anyone.check("--json", "--", "sh", "-c", "ls; touch marker; echo listed")
    assert [run["output"] for run in json.loads(done.stdout)["runs"].values()] == [["listed"]] * 2


@pytest.mark.parametrize("folder", ["/dev/shm", "/var/tmp", "/tmp"])
def test_the_systems_scratch_folders_are_in_the_view(anyone, folder):
    with tempfile.TemporaryDirectory(dir=folder) as name:
        top = Path(name)
        top.chmod(0o755)
        old, new = anyone.write(top / "own" / "old"), Path(f"{name}-new")
        line = f"set -e; cat {old}; echo; echo changed > {old}; touch {new}; cat {old}"
        assert anyone.check_shell(line)["output"] == ["from the real run", "changed"]
        assert (old.read_text(), new.exists()) == ("from the real run", False)


def test_shared_memory_is_still_memory(anyone):
    assert anyone.check_shell("stat -f -c %T /dev/shm")["output"] == ["tmpfs"]


def test_the_job_keeps_its_ids_and_may_start_a_container(anyone):
    own = str(ORDINARY_ID if anyone.switches else os.geteuid())
    assert anyone.check_shell("id -u; stat -c %u .; unshare --map-root-user id -u")["output"] == [own, own, "0"]


@pytest.mark.parametrize("ending", ["kill -SEGV $$", "sleep 300"], ids=["crash", "timeout"])
def test_nothing_is_left_after_a_failure(anyone, ending):
    before = with_results(anyone)
    run = anyone.check_shell(f"{HAVOC}; setsid sleep 300 & {ending}", "--timeout", "2")
    assert run["reason"] in ("the job died: Segmentation fault", "the job was still running after 2 s")
    assert (anyone.files(), anyone.processes()) == (before, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_nothing_is_left_after_the_command_gets_a_signal(anyone, number):
    before = with_results(anyone)
    check = anyone.start_check("--", "sh", "-c", f"{HAVOC}; setsid sleep 300 & sleep 301")
    wait_until(lambda: any(b"more" in log.read_bytes() for log in anyone.tmp.glob("*.log")))
    check.send_signal(number)
    check.communicate(timeout=120)
    assert check.returncode == (-number if number == signal.SIGKILL else 130)
    wait_until(lambda: not anyone.processes())
    assert anyone.files() == before


def test_the_layer_is_on_disk_and_not_in_memory(anyone):
    if anyone.run("stat", "-f", "-c", "%T", anyone.tmp).stdout.strip() not in ("ext2/ext3", "xfs", "btrfs"):
        pytest.skip("the temporary folder is on no local disk")
    check = anyone.start_check("--", "sh", "-c", "echo weights > checkpoint; sleep 300")
    wait_until(lambda: "started" in check.stderr.readline())
    wait_until(lambda: [each for each in anyone.tmp.rglob("checkpoint") if each.read_text() == "weights\n"])


def test_a_temporary_folder_in_memory_is_passed_over_for_a_disk(user):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        done = user.check("--only", "stock", "--", "true", TMPDIR=name)
    assert "in a view that keeps its writes in" in done.stderr and name not in done.stderr


@pytest.fixture
def with_a_mount(anyone):
    """The working folder holds a mount point, with an awkward name."""
    if os.geteuid():
        pytest.skip("only root can mount")
    anyone.write(anyone.home / "disk" / "data")
    anyone.mounts.append((anyone.home / "disk", anyone.make_folder(anyone.work / "a b,c:d")))
    return anyone


def test_a_mount_beneath_the_working_folder_is_in_the_view(with_a_mount):
    with_a_mount.write("beside")
    before = with_results(with_a_mount)
    line = (
        "set -e; cat a*/data; echo; echo new | tee a*/data beside; rm beside; mkdir fresh; rm -r out/best; cat a*/data"
    )
    assert with_a_mount.check_shell(line)["output"] == ["from the real run", "new", "new"]
    assert with_a_mount.files() == before


def test_a_large_file_beside_a_mount_is_never_written(with_a_mount):
    with_a_mount.write("weights", "x" * (8 << 20))
    before = with_a_mount.files()
    run = with_a_mount.check_shell("wc -c < weights; echo new > weights")
    assert (run["output"][0], with_a_mount.files() == before) == (str(8 << 20), True)
    assert any("read-only wherever" in each for each in run["refused_writes"]) == with_a_mount.is_ordinary


def test_in_a_crowded_folder_beside_a_mount_all_can_be_read_and_nothing_lands(with_a_mount):
    for number in range(300):
        with_a_mount.write(f"run-{number}/log", "old\n")
    (with_a_mount.work / "run-2" / "disk").symlink_to("../a b,c:d")
    with_a_mount.write(
        "job.sh", "cat run-*/log | wc -l; touch new run-1/new; ls new run-1/new; touch run-2/new run-2/disk/new"
    )
    before = with_a_mount.files()
    run = with_a_mount.check_shell("sh job.sh --output_dir run-1")
    assert (run["output"][:3], with_a_mount.files() == before) == (["300", "new", "run-1/new"], True)
    assert len(run["refused_writes"]) == with_a_mount.is_ordinary


def test_renaming_an_old_folder_works_for_root_and_is_explained_to_others(anyone):
    before = with_results(anyone)
    run = anyone.check_shell(f"{sys.executable} -c \"import os; os.rename('out', 'old')\" && ls old/best")
    if anyone.is_ordinary:
        assert "a folder that was there" in run["refused_writes"][0]
    else:
        assert run["output"] == ["model.onnx"]
    assert anyone.files() == before


def beneath_roots_folders(guest):
    (guest.top / "scratch" / "users").mkdir(parents=True)
    return guest.make_folder(guest.top / "scratch" / "users" / "me")


@pytest.mark.parametrize("way", ["command", "variable", "link"])
def test_an_ordinary_user_can_write_to_their_folder_beneath_other_peoples(guest, way):
    folder = beneath_roots_folders(guest)
    if way == "link":
        (guest.work / "out").symlink_to(folder)
    guest.write("job.sh", f"echo new > {folder}/file && cat {folder}/file")
    line = f"sh job.sh --output_dir={folder}/run" if way == "command" else "sh job.sh"
    assert guest.check_shell(line, **({"OUT": folder} if way == "variable" else {}))["output"] == ["new"]
    assert not list(folder.iterdir())


def test_a_write_that_the_view_cannot_take_fails_with_the_reason(guest):
    folder = beneath_roots_folders(guest)
    guest.write("job.sh", f"echo new > {folder}/file; echo went on")
    done = guest.check("--only", "patched", "--", "sh", "job.sh")
    assert "the view may have refused a write" in done.stdout and "another owner or group" in done.stdout
    assert not list(folder.iterdir())


def test_in_a_groups_folder_new_files_work_and_old_ones_are_refused_with_the_reason(guest):
    before = with_results(guest)
    for path in (guest.work, *guest.work.rglob("*")):
        os.chown(path, ORDINARY_ID, ORDINARY_ID + 1)
    run = guest.check_shell("mkdir out/step-1 && echo made; echo new > out/metrics.json; rm -r out/best")
    assert run["output"][0] == "made" and "run `newgrp` first" in run["refused_writes"][0]
    guest.group += 1
    assert guest.check_shell("echo new > out/metrics.json; rm -r out/best; cat out/m*")["output"] == ["new"]
    assert guest.files() == before


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({}, "home/.cache/huggingface/hub"),
        ({}, "home/.cache/torch/hub"),
        ({"HF_HOME": "../home/hf"}, "home/hf/datasets"),
        ({"HF_HUB_CACHE": "~/models"}, "home/models"),
        ({"XDG_CACHE_HOME": "caches"}, "work/caches/huggingface/hub"),
    ],
)
def test_downloads_are_kept_and_made_once(anyone, variables, cache):
    before, cache = anyone.files(), anyone.top / cache
    anyone.write(
        "job.sh", f"mkdir -p {cache}; [ -e {cache}/blob ] || echo fetched | tee {cache}/blob; touch {cache}/../other"
    )
    done = anyone.check("--json", "--", "sh", "job.sh", **variables)
    assert [run["output"] for run in json.loads(done.stdout)["runs"].values()] == [["fetched"], []]
    added = {anyone.top / name for name in anyone.files().keys() - before.keys()}
    assert added - {cache, *cache.parents} == {cache / "blob", anyone.work / "job.sh"}


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME"])
def test_a_cache_variable_that_names_the_users_work_does_not_expose_it(user, variable):
    before = with_results(user)
    assert user.check_shell(HAVOC, **{variable: user.work})["output"] == ["new", "old", "more"]
    assert user.files() == before


def test_an_output_folder_inside_a_cache_is_not_exposed(user):
    old = user.write(user.home / "data" / "out" / "model")
    user.check_shell(f"rm -r {old.parent}", HF_HUB_CACHE=user.home / "data")
    user.check("--", "mkdir", old.parent.with_name("new"), HF_HUB_CACHE=user.home / "data")
    assert [path.name for path in (user.home / "data").rglob("*")] == ["out", "model"]


def test_a_command_may_name_the_cache_that_it_downloads_to(user):
    cache = user.make_folder(user.home / "models")
    user.check_shell(f"ls {cache}; touch {cache}/blob", HF_HUB_CACHE=cache)
    assert (cache / "blob").exists()


def test_a_local_service_can_be_reached(anyone):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path := anyone.home / "agent"))
        server.listen()
        path.chmod(0o777)
        code = f"import socket; socket.socket(socket.AF_UNIX).connect('{path}'); print('connected')"
        assert anyone.check_shell(f'{sys.executable} -c "{code}"')["output"] == ["connected"]


def forbid_namespaces():
    """For real, by the limits of a user namespace of the test's own."""
    return [
        *("unshare", "--map-root-user", "sh", "-c"),
        'for kind in user mnt; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"',
        *("sh", sys.executable, "-m", "ds_gradfix", "check"),
    ]


def test_without_a_view_nothing_runs_and_both_ways_out_are_named(anyone):
    done = anyone.run(*forbid_namespaces(), "--", "touch", "ran")
    assert (done.returncode, "refuses a new namespace" in done.stderr) == (2, True), done.stderr
    assert "DS_GRADFIX=1" in done.stderr and "--in-place" in done.stderr
    assert anyone.files().keys() == {"home", "work", "tmp"}

    anyone.run(*forbid_namespaces(), "--in-place", "--", "sh", "-c", "echo once >> ran")
    assert [(path.name, path.read_text()) for path in anyone.work.iterdir()] == [("ran", "once\n")]


def test_where_no_disk_can_hold_the_layer_it_is_kept_in_memory(user):
    """As in a container whose every folder is on an overlay."""
    if os.geteuid():
        pytest.skip("only root can mount")

    def on_overlays():
        linux.detach_mounts()
        for number, place in enumerate((user.tmp, user.home, user.work, Path("/var/tmp"))):
            upper, work = (user.make_folder(user.top / "container" / f"{name}{number}") for name in ("upper", "work"))
            linux.mount_overlay(str(place), str(upper), str(work), str(place), as_root=True)
        os.chdir(user.work)

    done = user.check("--only", "patched", "--", "sh", "-c", "echo new > file; cat file", prepare=on_overlays)
    assert "keeps its writes in memory" in done.stderr and "  | new\n" in done.stdout
    assert not list(user.top.rglob("file"))
