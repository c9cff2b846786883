"""Runs jobs in worker processes, so that a kernel that faults or hangs takes only its own job down."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

Job = TypeVar("Job")
Work = Callable[[Job], "str | None"]  # returns what is wrong, if anything

_START_SECONDS = 120.0  # on top of a worker's first job, to import torch and open the GPU


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _serve(pipe: Connection) -> None:
    """An exception ends the worker: after a fault, its CUDA context can run nothing more."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
    try:
        work: Work[Any] = pipe.recv()  # only now, as unpickling it may import torch
        while True:
            pipe.send((work(pipe.recv()), True))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        pipe.send((_describe(error), False))


@dataclass
class _Worker:
    process: multiprocessing.process.BaseProcess
    pipe: Connection
    job: Any = None
    deadline: float = 0.0

    @classmethod
    def start(cls, work: Work[Any]) -> _Worker:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        pipe, other_end = context.Pipe()
        process = context.Process(target=_serve, args=(other_end,), daemon=True)
        process.start()
        other_end.close()
        pipe.send(work)
        return cls(process, pipe)

    def give(self, job: Any, seconds: float) -> None:
        self.job, self.deadline = job, time.monotonic() + seconds
        self.pipe.send(job)

    def outcome(self) -> tuple[str | None, bool]:
        """What is wrong with its job, and whether it can take another."""
        if not self.pipe.poll():
            return "it hangs: there was no result within the time limit", False
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return f"its worker died with status {self.process.exitcode}", False

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_all(
    work: Work[Job], jobs: Sequence[Job], workers: int, timeout: float
) -> Iterator[tuple[Job, str | None]]:
    """Each job with what is wrong, as they finish. With no workers they run here, and with no time limit."""
    if workers:
        yield from _in_workers(work, deque(jobs), workers, timeout)
        return
    for job in jobs:
        try:
            yield job, work(job)
        except Exception as error:
            yield job, _describe(error)


def _in_workers(
    work: Work[Job], waiting: deque[Job], workers: int, timeout: float
) -> Iterator[tuple[Job, str | None]]:
    busy: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                busy.append(_Worker.start(work))
                busy[-1].give(waiting.popleft(), timeout + _START_SECONDS)
            wait([each.pipe for each in busy], min(each.deadline for each in busy) - time.monotonic())
            for worker in [each for each in busy if each.pipe.poll() or each.deadline <= time.monotonic()]:
                job, (fault, usable) = worker.job, worker.outcome()
                if usable and waiting:
                    worker.give(waiting.popleft(), timeout)
                else:
                    busy.remove(worker)
                    worker.stop()
                yield job, fault
    finally:
        for worker in busy:
            worker.stop()
