"""The directory of a shared search is private, and is deleted however its processes end."""

import errno
import multiprocessing
import os
import shutil
import signal
import stat
import tempfile
import threading
import time
from multiprocessing import forkserver
from pathlib import Path

import pytest

from pymc_vb.core.progress import run_to_completion
from pymc_vb.parallel.shared_directory import SharedDirectory
from pymc_vb.parallel.shared_search import SharedSearch

TIMEOUT = 240  # seconds, reached only by a failing test
FORK = multiprocessing.get_context("fork")
ROOT_NAME = "pymc_vb-test"


@pytest.fixture(autouse=True)
def use_private_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def join_directory():
    directory = SharedDirectory(ROOT_NAME, "secret")
    assert directory.acquire_membership()
    return directory


class WorkerKillingTask:
    """A task that kills any process that runs it, except the one that created it."""

    def __init__(self):
        self.creator_pid = os.getpid()

    def run_task(self, context):
        yield 0.0
        if os.getpid() != self.creator_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        return b"survivor"


def test_locks_of_killed_worker_are_released(tmp_path):
    tasks = {"only": WorkerKillingTask()}
    worker = FORK.Process(target=lambda: run_to_completion(join_directory().run_tasks(None, tasks)))
    worker.start()
    worker.join()
    directory = join_directory()
    assert worker.exitcode == -signal.SIGKILL
    assert run_to_completion(directory.run_tasks(None, tasks)) == [b"survivor"]
    directory.release_membership()
    assert not list(tmp_path.iterdir())


def test_waiting_chain_handles_keyboard_interrupt():
    tasks, holder, waiter = {"only": WorkerKillingTask()}, join_directory(), join_directory()
    running_task = holder.run_tasks(None, tasks)
    next(running_task)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run_to_completion(waiter.run_tasks(None, tasks))
    holder.release_membership()
    waiter.release_membership()


def test_directory_is_private_and_exists_until_last_member_leaves(tmp_path):
    first, second = join_directory(), join_directory()
    first.write_result("result", b"content")
    first.release_membership()
    assert stat.S_IMODE((tmp_path / ROOT_NAME).stat().st_mode) == 0o700
    assert second.read_result("result") == b"content"
    second.release_membership()
    assert not list(tmp_path.iterdir())


def test_foreign_directory_is_neither_joined_nor_changed(tmp_path):
    (tmp_path / ROOT_NAME).mkdir(mode=0o700)
    (tmp_path / ROOT_NAME / "result").write_bytes(b"foreign")
    assert not SharedDirectory(ROOT_NAME, "secret").acquire_membership()
    assert [path.name for path in tmp_path.rglob("*")] == [ROOT_NAME, "result"]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_deleted_directory_is_neither_read_nor_created_again(tmp_path, is_replaced):
    directory = join_directory()
    shutil.rmtree(tmp_path / ROOT_NAME)
    if is_replaced:
        (tmp_path / ROOT_NAME / "secret" / "members").mkdir(parents=True)
        (tmp_path / ROOT_NAME / "secret" / "only").write_bytes(b"foreign")
    expected = set(tmp_path.rglob("*"))
    with pytest.raises(OSError, match=r"deleted or replaced.*TMPDIR"):
        run_to_completion(directory.run_tasks(None, {"only": WorkerKillingTask()}))
    directory.release_membership()
    assert set(tmp_path.rglob("*")) == expected


def test_simultaneous_joins_and_leaves_raise_nothing_and_leave_no_files(tmp_path):
    barrier = FORK.Barrier(4, timeout=TIMEOUT)

    def join_and_leave():
        for index in range(100):
            directory = SharedDirectory(f"{ROOT_NAME}-{index}", "secret")
            barrier.wait()
            if directory.acquire_membership():
                directory.write_result("result", b"content")
            if index % 2:  # otherwise the joins also race with the deletion
                barrier.wait()
            directory.release_membership()

    workers = [FORK.Process(target=join_and_leave, daemon=True) for _ in range(barrier.parties)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(TIMEOUT)
    assert [worker.exitcode for worker in workers] == [0] * barrier.parties
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("method", "code"),
    [("mkdir", errno.EROFS), ("touch", errno.ENOSPC), ("write_bytes", errno.ENOSPC)],
)
def test_file_system_error_names_cause_and_remedy(tmp_path, monkeypatch, method, code):
    def raise_error(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    directory = SharedDirectory(ROOT_NAME, "secret")
    with monkeypatch.context() as patch:
        patch.setattr(Path, method, raise_error)
        with pytest.raises(OSError, match=f"{tmp_path.name}.*{os.strerror(code)}.*TMPDIR"):
            directory.acquire_membership()
            directory.write_result("result", b"content")
    directory.release_membership()
    assert not list(tmp_path.iterdir())


WORKER_PROGRAM = """
import tempfile, time, numpy as np
from pymc_vb.parallel.shared_directory import exit_with_parent
exit_with_parent()
tempfile.tempdir = temporary_directory
search.join_run(np.random.SeedSequence(0, spawn_key=(chain,)), None)
connection.send("joined")
time.sleep(timeout)
"""


def run_parent(start_method, connection):
    # A fork server that an earlier test started is not a child of this forked process.
    vars(forkserver._forkserver).update(vars(forkserver.ForkServer()))
    scope = {"search": SharedSearch(), "connection": connection, "timeout": 2 * TIMEOUT}
    scope["temporary_directory"] = tempfile.tempdir
    for chain in range(2):
        arguments = WORKER_PROGRAM, scope | {"chain": chain}  # a worker cannot import this module
        context = multiprocessing.get_context(start_method)
        context.Process(target=exec, args=arguments, daemon=True).start()
    time.sleep(TIMEOUT)


@pytest.mark.parametrize(
    "start_method",
    ["fork", *(pytest.param(name, marks=pytest.mark.full) for name in ("spawn", "forkserver"))],
)
def test_workers_exit_and_delete_directory_when_parent_is_killed(tmp_path, start_method):
    receiver, sender = FORK.Pipe(duplex=False)
    parent = FORK.Process(target=run_parent, args=(start_method, sender))
    parent.start()
    sender.close()
    try:
        for _ in range(2):
            assert receiver.poll(TIMEOUT) and receiver.recv() == "joined"
        assert len(list(tmp_path.glob("pymc_vb*"))) == 1
    finally:
        parent.kill()
    assert receiver.poll(TIMEOUT)
    with pytest.raises(EOFError):  # every process that had the pipe has exited
        receiver.recv()
    assert not list(tmp_path.glob("pymc_vb*"))
