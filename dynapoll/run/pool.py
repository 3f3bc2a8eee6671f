"""Provides the small thread pool that makes a run's requests, or calls its handlers.

Unlike those of ``ThreadPoolExecutor``, its threads are daemons, so a request that hangs can't keep
the process from exiting.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import TypeAlias

from dynapoll.run.sync import Waker

Job: TypeAlias = Callable[[], None]
Scope: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


class Pool:
    """A set of threads that grows on demand. A job must catch its own exceptions.

    Each thread spends its whole life inside ``with scope()``.
    """

    def __init__(self, name: str, waker: Waker, scope: Scope = contextlib.nullcontext) -> None:
        self._name, self._in_flight, self._scope = name, waker.in_flight, scope
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Job, threads_needed: int) -> None:
        """Queues ``job``, first starting one more thread if there are under ``threads_needed``.

        Raises ``RuntimeError``, and doesn't queue the job, if that thread can't be started.
        """
        if len(self._threads) < threads_needed:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._in_flight.add(job)
        self._jobs.put(job)

    def dismiss(self, *, wait: bool) -> None:
        """Tells the threads to end once the queued jobs are done. With ``wait``, joins them."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _serve(self) -> None:
        process = os.getpid()
        with self._scope():
            # If a job forks, this thread also exists in the child. No more jobs will come there, so
            # the thread must end instead of waiting for one.
            while os.getpid() == process and (job := self._jobs.get()) is not None:
                job()
                self._in_flight.remove(job)
                # A job may hold megabytes, which shouldn't be kept while waiting for the next.
                del job
