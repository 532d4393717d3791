"""A private temporary directory through which worker processes share tasks and results.

The results are unpickled, so no process may read a directory that another user created. The first
worker builds the directory with `mkdtemp` and renames it to the shared path. All files are in a
subdirectory with a secret name, which other users cannot list and so cannot reproduce.
"""

import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.progress import Progress, TaskCount
from pymc_vb.parallel.tasks import Task

_MIN_POLL_INTERVAL = 2e-4  # seconds, about the duration of the shortest task
_MAX_POLL_INTERVAL = 0.05  # seconds, which bounds the delay after a long task
_BACKOFF_FACTOR = 1.3  # growth of the interval after each poll that finds no result

#: Held for each file operation, so that the thread of `exit_with_parent` never interrupts one.
_file_mutex = threading.RLock()
_joined_directories: set["SharedDirectory"] = set()


@contextmanager
def _guard_file_access() -> Iterator[None]:
    """Hold `_file_mutex`, and add the cause and the remedy to any `OSError`."""
    try:
        with _file_mutex:
            yield
    except OSError as error:
        raise OSError(
            "Parallel chains share the mode search through the temporary directory, and "
            f"{tempfile.tempdir or 'it'} cannot be used: {error.strerror or error}. Set the "
            "environment variable TMPDIR to a writable directory with free space before starting "
            "Python."
        ) from None  # the original names the secret subdirectory


class SharedDirectory:
    """A task pool of the processes that join with the same `name` and `secret`.

    Each member has a marker file in `members`. Only an empty `members` can be removed, and no file
    can be created in a removed directory, so exactly one process deletes it, after its last
    use. `FileLock` creates missing directories, so only a member may acquire a lock.
    """

    def __init__(self, name: str, secret: str) -> None:
        with _guard_file_access():
            self._root = Path(tempfile.gettempdir(), name)
        self._path, self._member_id = self._root / secret, uuid4().hex
        self._marker = self._path / "members" / self._member_id
        self._held_locks: dict[str, FileLock] = {}

    def acquire_membership(self) -> bool:
        """Register as a member. Return False if the path is another user's or is being deleted."""
        with _guard_file_access():
            if not (self._create_directory() or self._create_marker()):
                return False
            _joined_directories.add(self)
            # Release the membership at exit if the worker aborts.
            self._finalizer = Finalize(None, self.release_membership, exitpriority=0)
        self._acquire_lock(self._member_id)
        with _guard_file_access():
            self._marker = self._marker.rename(self._marker.with_suffix(".locked"))
        return True

    def _create_directory(self) -> bool:
        """Create the directory and the marker atomically. Return False if the path exists."""
        staging = Path(tempfile.mkdtemp(prefix=f"{self._root.name}-", dir=self._root.parent))
        try:
            marker = staging / self._marker.relative_to(self._root)
            marker.parent.mkdir(parents=True)
            marker.touch()
            with suppress(OSError):  # the error for an existing path depends on the platform
                staging.rename(self._root)
                return True
            return False
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _create_marker(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            self._marker.touch()
            return True
        return False

    def release_membership(self) -> None:
        """Release all locks, and delete the directory if no other member is alive."""
        with _file_mutex:
            if self not in _joined_directories:
                return
            _joined_directories.remove(self)
            self._finalizer.cancel()
            with suppress(OSError):
                self._remove_dead_members()
                self._marker = self._marker.rename(self._marker.with_suffix(""))
            for name in list(self._held_locks):
                self._release_lock(name)
            with suppress(OSError):  # `rmdir` fails for all but the last member
                self._marker.unlink()
                self._marker.parent.rmdir()
                self._delete_directory()

    def _remove_dead_members(self) -> None:
        """Remove the marker of each other member whose membership lock no process holds."""
        for marker in list(self._marker.parent.glob("*.locked")):
            if marker != self._marker and self._acquire_lock(marker.stem):
                marker.unlink(missing_ok=True)
                self._release_lock(marker.stem)

    def _delete_directory(self) -> None:
        # Rename first, so that `rmtree` cannot delete a new directory created at the same path.
        retired = self._root.rename(f"{self._root}-{self._member_id}")
        shutil.rmtree(retired, ignore_errors=True)

    def _check_membership(self) -> None:
        if not self._marker.exists():
            raise OSError("another program deleted or replaced the files of this run")

    def _acquire_lock(self, name: str) -> bool:
        """Return whether the lock `name` was acquired. The OS releases it if this process exits."""
        with _guard_file_access(), suppress(Timeout):
            self._check_membership()
            lock = FileLock(self._path / f"{name}.lock", blocking=False, thread_local=False)
            lock.acquire()
            self._held_locks[name] = lock
            return True
        return False

    def _release_lock(self, name: str) -> None:
        with _file_mutex:
            if lock := self._held_locks.pop(name, None):
                lock.release()

    def read_result(self, name: str) -> bytes | None:
        """Return the content stored under `name`, or None if there is none yet."""
        with _guard_file_access():
            self._check_membership()
            path = self._path / name
            return path.read_bytes() if path.exists() else None

    def write_result(self, name: str, content: bytes) -> None:
        """Store `content` under `name` atomically; another member may write it concurrently."""
        with _guard_file_access():
            self._check_membership()
            partial = self._path / uuid4().hex
            partial.write_bytes(content)
            with suppress(FileExistsError):  # Windows, where `replace` fails on an open file
                partial.rename(self._path / name)

    def run_tasks(self, context: WarmupContext, tasks: Mapping[str, Task]) -> Progress[list[bytes]]:
        """Run the `tasks` that no other member has locked, and return all results in order."""
        results: dict[str, bytes] = {}
        interval = _MIN_POLL_INTERVAL
        while pending := [name for name in tasks if name not in results]:
            for name in pending:
                attempt = self._try_task(context, name, tasks[name])
                if result := (yield from attempt):
                    results[name], interval = result, _MIN_POLL_INTERVAL
                    yield TaskCount(len(results), len(tasks))
            if len(results) + len(pending) == len(tasks):
                time.sleep(interval)
                interval = min(interval * _BACKOFF_FACTOR, _MAX_POLL_INTERVAL)
        return [results[name] for name in tasks]

    def _try_task(self, context: WarmupContext, name: str, task: Task) -> Progress[bytes | None]:
        """Return the result of `task`, or None if another process is running it."""
        if (result := self.read_result(name)) or not self._acquire_lock(name):
            return result
        try:
            if (result := self.read_result(name)) is None:
                self.write_result(name, result := (yield from task.run_task(context)))
        finally:
            self._release_lock(name)
        return result


def exit_with_parent() -> None:
    """Make a daemon process release its directories and exit when its parent process exits.

    `multiprocessing` terminates daemon processes only if the parent exits normally.
    """
    if multiprocessing.current_process().daemon and (parent := multiprocessing.parent_process()):
        _start_watchdog(parent)


@cache
def _start_watchdog(parent: multiprocessing.process.BaseProcess) -> None:
    def watch_parent() -> None:
        parent.join()
        with _file_mutex:
            for directory in list(_joined_directories):
                directory.release_membership()
            os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
