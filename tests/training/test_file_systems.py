"""Run folders on file systems that are slow to show a new name, or cannot lock, sync or rename."""

import errno
import fcntl
import os
import socket
import stat
import time
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from support import disk, progress
from support.errors import UserError
from tests.training.faults import before
from tests.training.jobs import JOB, assert_one_error, losses
from training import run_folder


def failing(original, number, when=lambda *_: True):
    def call(*arguments):
        if when(*arguments):
            raise OSError(number, os.strerror(number))
        return original(*arguments)

    return call


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def hide_from_rank_1(seconds):
    """As an NFS client that has looked for the run's folder too early."""
    access, shows_at = os.access, {}

    def stale(path, mode):
        if dist.is_initialized() and dist.get_rank() == 1 and Path.cwd() in Path(path).parents:
            now = time.monotonic()
            return now > shows_at.setdefault("time", now + seconds) and access(path, mode)
        return access(path, mode)

    os.access, progress._FIRST_S = stale, 0


def awkward_mount():
    hide_from_rank_1(0.5)
    fcntl.flock = failing(fcntl.flock, errno.ENOLCK, lambda file, _: is_run_lock(file))
    os.fsync = failing(os.fsync, errno.EINVAL, is_folder)


def is_run_lock(file):
    lock = Path("run/.lock")
    return isinstance(file, int) and lock.exists() and os.path.samestat(os.fstat(file), lock.stat())


def test_a_run_trains_and_saves_on_a_slow_mount_without_locks_or_folder_syncs(
    cli, tmp_path, job_losses
):
    ended = cli("train", *JOB, "run.dir=run", setup=awkward_mount)
    assert ended.stderr.count("Still waiting for rank 1 to see") == 1
    assert losses(tmp_path / "run") == job_losses
    assert list(tmp_path.glob("run/checkpoints/step_*"))
    assert {path.name for path in tmp_path.glob("run/.*")} == {".lock", ".started.json"}


@pytest.mark.system
def test_doctor_waits_for_a_slow_mount_too(cli):
    ended = cli("doctor", *JOB, setup=partial(hide_from_rank_1, 0.5))
    assert "Still waiting for rank 1 to see" in ended.stderr and "0 fault(s)" in ended.stdout


def never_shown():
    hide_from_rank_1(1e9)
    disk.VISIBLE_WITHIN_S = 0.1


def bucket():
    def refuse(path, _):
        if path.is_dir():
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    before(Path, "rename", refuse)


@pytest.mark.parametrize(
    ("setup", "words"),
    [(never_shown, "rank 1 does not see"), (bucket, "cannot rename a folder: Operation not supp")],
)
def test_a_folder_that_cannot_work_is_refused_before_the_first_step(cli, tmp_path, setup, words):
    assert_one_error(cli("train", *JOB, "run.dir=run", setup=setup, status=2).output, words)
    assert not losses(tmp_path / "run") and not list(tmp_path.glob("run/.scratch*"))


def test_a_name_that_shows_once_its_folder_is_listed_needs_no_wait(tmp_path, monkeypatch):
    scandir, listed = os.scandir, []
    monkeypatch.setattr(disk, "VISIBLE_WITHIN_S", 0)
    monkeypatch.setattr(os, "access", lambda *_: tmp_path in listed)
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert disk.wait_until_visible(tmp_path / "new/below")


@pytest.mark.parametrize(
    ("number", "words"),
    [(errno.EINVAL, "cannot write a file through"), (errno.ENOSPC, "Give it room")],
)
def test_a_failed_sync_of_a_file_gets_its_true_reason(tmp_path, monkeypatch, number, words):
    monkeypatch.setattr(os, "fsync", failing(os.fsync, number))
    with pytest.raises(UserError, match=words):
        run_folder.check_file_system(tmp_path)


def test_only_a_folder_s_unsupported_sync_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for number, path in (errno.EINVAL, tmp_path / "file"), (errno.EIO, tmp_path):
        monkeypatch.setattr(os, "fsync", failing(os.fsync, number))
        with pytest.raises(OSError, match=os.strerror(number)):
            disk.sync_path(path)


@pytest.fixture(params=[None, errno.ENOLCK, errno.ENOSYS], ids=["flock", "ENOLCK", "ENOSYS"])
def any_locks(request, monkeypatch):
    monkeypatch.setattr(run_folder, "_LEASE_S", 1.0)
    monkeypatch.setattr(run_folder, "_DYING_S", 0.5)
    if request.param:
        monkeypatch.setattr(fcntl, "flock", failing(fcntl.flock, request.param))


def test_the_lock_keeps_a_second_job_out_until_it_is_released(tmp_path, any_locks):
    held = run_folder.lock(tmp_path)
    with pytest.raises(UserError, match="another job is running"):
        run_folder.check_usable(tmp_path)
    held.release()
    run_folder.lock(tmp_path).release()


def test_what_a_killed_job_on_another_node_left_blocks_nothing(tmp_path, any_locks):
    held = run_folder.lock(tmp_path)
    left = {path: path.read_text() for path in tmp_path.glob(".*")}
    held.release()
    for path, text in left.items():
        path.write_text(text.replace(socket.gethostname(), "elsewhere"))
    run_folder.lock(tmp_path).release()
