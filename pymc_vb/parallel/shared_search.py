"""One mode search for all the chains of a `pm.sample` call, in any number of processes.

PyMC gives its workers no communication channel, so they use a `SharedDirectory`. Tasks are seeded,
so a worker that cannot join the directory computes the same result independently.
"""

import hmac
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pymc_vb.core.progress import Progress
from pymc_vb.parallel.shared_directory import SharedDirectory
from pymc_vb.parallel.tasks import Executor, SerialExecutor

_RESULT_NAME = "result"
_DIGEST_LENGTH = 24  # hexadecimal digits: 96 bits, and paths stay within the limit of Windows


class SharedSearch:
    """Groups the chains of one step into runs, by the entropy that their seeds share.

    Chains in the owner process run sequentially, so they share the result in memory.
    """

    def __init__(self) -> None:
        self._owner_pid, self._key = os.getpid(), secrets.token_bytes()
        weakref.finalize(self, _remove_abandoned_directories, self._key, self._owner_pid)
        self._reset_run()

    def _reset_run(self) -> None:
        self._directory: SharedDirectory | None = None
        self._run_id, self._result = ("", 0), b""
        self._spawn_keys: set[tuple[int, ...]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {"_owner_pid": self._owner_pid, "_key": self._key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_run()

    def take_ownership(self) -> None:
        """Make this process the owner, whose chains run sequentially and share no directory."""
        self._owner_pid = os.getpid()

    def join_run(self, seed: np.random.SeedSequence, job: Any) -> None:
        """Register the chain with `seed`. `job` identifies all other inputs of the search."""
        run_id = _compute_digest(self._key, repr((seed.entropy, job))), os.getpid()
        self._leave_directory()
        if run_id != self._run_id or seed.spawn_key in self._spawn_keys:  # a repeat is a new run
            self._reset_run()
        self._run_id = run_id
        self._spawn_keys.add(seed.spawn_key)
        if os.getpid() != self._owner_pid and not self._result:
            name = _get_prefix(self._key) + run_id[0]
            directory = SharedDirectory(name, _compute_digest(self._key, name))
            self._directory = directory if directory.acquire_membership() else None

    def get_result(self, search: Callable[[Executor], Progress[bytes]]) -> Progress[bytes]:
        """Return the cached result, or else run this process's tasks of `search(executor)`."""
        directory = self._directory
        self._result = self._result or (directory and directory.read_result(_RESULT_NAME)) or b""
        if not self._result:
            self._result = yield from search(directory or SerialExecutor())
            if directory:
                directory.write_result(_RESULT_NAME, self._result)
        self._leave_directory()
        return self._result

    def _leave_directory(self) -> None:
        if self._directory:
            self._directory.release_membership()
        self._directory = None


def _compute_digest(key: bytes, message: str) -> str:
    return hmac.new(key, message.encode(), "sha256").hexdigest()[:_DIGEST_LENGTH]


def _get_prefix(key: bytes) -> str:
    return f"pymc_vb-{_compute_digest(key, 'prefix')}-"


def _remove_abandoned_directories(key: bytes, owner_pid: int) -> None:
    """Delete the directories for `key` left by killed workers, if this process is `owner_pid`."""
    if os.getpid() == owner_pid:
        with suppress(FileNotFoundError):  # there is no usable temporary directory
            for path in Path(tempfile.gettempdir()).glob(f"{_get_prefix(key)}*"):
                shutil.rmtree(path, ignore_errors=True)
