"""Running fits in this process, in worker processes, or on a Dask cluster.

Each function consumes a task only when a worker is idle, which bounds the memory in use.
"""

import signal
import threading
from collections.abc import Generator, Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from pymc_vb.batch.fitter import FitResult, Fitter
from pymc_vb.batch.result import FAILED, FitSummary
from pymc_vb.parallel.shared_directory import exit_with_parent
from pymc_vb.parallel.tasks import worker_lock

_MAX_SHAPE_COUNT = 8  # data shapes compiled before a worker is replaced; numba never frees code
_TASKS_PER_WORKER = 2  # submitted to Dask concurrently, so that no worker is idle between tasks

type Tasks = Iterator[tuple[Hashable, bytes]]
type Results = Generator[tuple[Hashable, FitResult]]


class _Interrupt(BaseException):
    """Raised on SIGINT, since `pm.sample` handles `KeyboardInterrupt` by skipping a chain."""


def _raise_interrupt(*_: Any) -> None:
    raise _Interrupt


def run_serially(fitter: Fitter, tasks: Tasks) -> Results:
    """Run `tasks` with `fitter` in this process, and yield each name and result."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    can_handle = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    for name, task in tasks:
        try:
            if can_handle:
                signal.signal(signal.SIGINT, _raise_interrupt)
            result = fitter.fit_dataset(task)
        except _Interrupt:
            raise KeyboardInterrupt from None
        finally:
            if can_handle:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        yield name, result


def _serve_tasks(job: Fitter | bytes, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent terminates its workers
    exit_with_parent()
    fitter = cloudpickle.loads(job) if isinstance(job, bytes) else job
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        while True:
            connection.send(fitter.fit_dataset(connection.recv_bytes()))


class _Worker:
    """A process that runs one fit at a time, so that a crash loses only that fit."""

    def __init__(self, context: Any, job: Fitter | bytes) -> None:
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=_serve_tasks, args=(job, child_connection), daemon=True
        )
        self.process.start()
        child_connection.close()
        self._has_started = False

    def receive_result(self) -> FitResult | None:
        """Return the next `FitResult`, or None for the worker's start-up message."""
        try:
            result, self._has_started = self.connection.recv(), True
        except (EOFError, OSError):
            self.process.join()
            reason = f"The worker process exited with code {self.process.exitcode}"
            if not self._has_started:
                raise RuntimeError(
                    f"{reason} as it started. In a script, call sample_batch under "
                    '`if __name__ == "__main__":`, or pass cores=1.'
                ) from None
            return FitResult(FitSummary(FAILED, reason=f"{reason}. It may have run out of memory."))
        return result

    def stop_process(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def run_in_processes(fitter: Fitter, tasks: Tasks, process_count: int, context: Any) -> Results:
    """Yield the name and result of each of `tasks`, run in `process_count` worker processes."""
    job = fitter if context.get_start_method() == "fork" else cloudpickle.dumps(fitter)
    workers: list[_Worker] = []
    running: dict[Any, tuple[_Worker, Hashable]] = {}
    try:
        while True:
            for name, task in islice(tasks, process_count - len(running)):
                workers = [worker for worker in workers if worker.process.is_alive()]
                idle = [worker for worker in workers if worker.connection not in running]
                worker = idle[0] if idle else _Worker(context, job)
                workers += [] if idle else [worker]
                running[worker.connection] = worker, name
                with suppress(ConnectionError):  # `receive_result` reports the exit
                    worker.connection.send_bytes(task)
            if not running:
                return
            for connection in wait(list(running)):
                worker, name = running[connection]
                if result := worker.receive_result():
                    del running[connection]
                    if result.shape_count >= _MAX_SHAPE_COUNT:
                        worker.stop_process()
                    yield name, result
    finally:
        for worker in workers:
            worker.stop_process()


def count_workers(client: Any) -> int:
    """Return the number of workers of the Dask `client`, or 1 if it has none."""
    return max(len(client.nthreads()), 1)


def run_on_cluster(fitter: Fitter, tasks: Tasks, client: Any) -> Results:
    """Run `tasks` on the workers of a Dask `client`, and yield each name and result."""
    import distributed

    job = client.submit(bytes, cloudpickle.dumps(fitter), pure=False)
    running: dict[Any, Hashable] = {}
    try:
        while True:
            free_count = max(_TASKS_PER_WORKER * count_workers(client) - len(running), 0)
            for name, task in islice(tasks, free_count):
                running[client.submit(_fit_on_worker, job, task, pure=False)] = name
            if not running:
                return
            for future in distributed.wait(list(running), return_when="FIRST_COMPLETED").done:
                try:
                    result = future.result()
                except Exception as error:  # such as Dask's KilledWorker
                    result = FitResult(FitSummary.from_error(error))
                yield running.pop(future), result
    finally:
        client.cancel(list(running))


def _fit_on_worker(job: bytes, task: bytes) -> FitResult:
    with worker_lock:
        return _load_fitter(job).fit_dataset(task)


@lru_cache(maxsize=2)
def _load_fitter(job: bytes) -> Fitter:
    return cloudpickle.loads(job)
