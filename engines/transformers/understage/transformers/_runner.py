"""Runs the requests of transformers' server on one model, in this process."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from transformers.cli.serving import utils

from .._errors import Error, UnsupportedError
from ._load import engine_of


class Runner(utils.GenerateRunner):
    """It stands in for the queues to the process in which transformers would keep the model."""

    def __init__(self, model: Any, processor: Any, threads: int) -> None:
        if threads > 1:
            _refuse_request_state(model)
        self.results: queue.Queue[Any] = queue.Queue()
        super().__init__(model, processor, lambda *results: self.results.put(results))
        self._turns = _Turns()
        for _ in range(threads - 1):
            threading.Thread(target=self._process_requests, name="generate", daemon=True).start()

    def put(self, request: tuple[Any, ...]) -> None:
        """The server calls this on one thread. It only queues the work."""
        method, request_id, *arguments = request
        is_seeded = method == "generate" and arguments[1].get("seed") is not None

        def queue_in_turn(item: tuple[Any, ...]) -> None:
            work = partial(self._run, request_id, is_seeded, item[1])
            queue.Queue.put(self.queue, (request_id, work, *item[2:]))

        self.queue.put = queue_in_turn
        getattr(self, method)(request_id, *arguments)

    def _run(
        self, request_id: int, is_seeded: bool, work: Callable[..., Any], *given: Any, **named: Any
    ) -> Any:
        # All threads share torch's random numbers. So a request with a seed runs alone, and then
        # puts them back as they were.
        gpus = [self.model.device] if self.model.device.type == "cuda" else []
        try:
            with self._turns.take(is_seeded), torch.random.fork_rng(gpus, enabled=is_seeded):
                return work(*given, **named)
        except Error:
            self._stop_if_dead(request_id)
            raise

    def _stop_if_dead(self, request_id: int) -> None:
        """The server then answers 503, reports bad health, and exits."""
        try:
            engine_of(self.model)._check_files()
        except Error as cause:
            self.send_results([], [], [(request_id, utils.EngineDeadError(str(cause)))])


class _Turns:
    """Lets requests run together or alone, in the order in which they come."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._changed = threading.Condition()
        self._running = 0
        self._is_one_alone = False

    @contextmanager
    def take(self, alone: bool) -> Iterator[None]:
        with self._entrance, self._changed:
            self._changed.wait_for(lambda: not (self._running and (alone or self._is_one_alone)))
            self._running += 1
            self._is_one_alone = alone
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()


def _refuse_request_state(model: Any) -> None:
    """Some models keep what they know of one request's positions on a module that all share."""
    for name, module in model.named_modules():
        rope = str(getattr(module, "rope_type", ""))
        if hasattr(module, "rope_deltas") or "dynamic" in rope or "longrope" in rope:
            raise UnsupportedError(
                f"--parallel would mix up requests, because {name or 'the model'} keeps the "
                "positions of one; leave it out"
            )
