"""Runs jobs in worker processes, so that a kernel that faults or hangs takes only its own job down."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

Job = TypeVar("Job")
Work = Callable[[Job], "str | None"]  # returns what is wrong, if anything

_START_SECONDS = 120.0  # on top of a worker's first job, to import torch and open the GPU


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _start() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores


def _within(seconds: float, work: Work[Any], job: Any) -> str | None:
    """faulthandler ends the process even while native code holds the GIL, and shows where it was."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return work(job)
    finally:
        faulthandler.cancel_dump_traceback_later()


def run_all(
    work: Work[Job], jobs: Sequence[Job], workers: int, timeout: float
) -> Iterator[tuple[Job, str | None]]:
    """Each job with what is wrong, in order. With no workers they run here, and with no time limit."""
    if workers:
        yield from zip(jobs, _in_workers(work, jobs, workers, timeout))
        return
    for job in jobs:
        try:
            yield job, work(job)
        except Exception as error:
            yield job, _describe(error)


def _in_workers(work: Work[Job], jobs: Sequence[Job], workers: int, timeout: float) -> Iterator[str | None]:
    """A pool for each worker, since a process that dies breaks its whole pool."""
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()

    def outcome(job: Job) -> str | None:
        try:
            pool, seconds = idle.get_nowait(), timeout
        except queue.Empty:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            pool, seconds = ProcessPoolExecutor(1, context, _start), timeout + _START_SECONDS
        deadline = time.monotonic() + seconds
        try:
            fault = pool.submit(_within, seconds, work, job).result()
        except Exception as error:  # after a fault, its CUDA context can run nothing more
            pool.shutdown()
            if not isinstance(error, BrokenProcessPool):
                return _describe(error)
            late = time.monotonic() >= deadline
            return "it hangs: there was no result within the time limit" if late else "its worker died"
        idle.put(pool)
        return fault

    try:
        with ThreadPoolExecutor(workers) as threads:
            yield from threads.map(outcome, jobs)
    finally:
        while not idle.empty():
            idle.get().shutdown()
