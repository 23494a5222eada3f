"""Awaiting tickets and waves in asyncio, through the engine's completion fd."""

from __future__ import annotations

import asyncio
import contextlib
import select
from collections.abc import Callable
from typing import Any, TypeVar

from ._errors import CancelledError, Error
from ._native import Lease, Ticket, Waves

_Result = TypeVar("_Result")


async def result(ticket: Ticket[_Result]) -> _Result:
    try:
        await _until(ticket.done, ticket)
    except asyncio.CancelledError:
        ticket.cancel()
        # Once the task has ended, nothing may write to its destination or hold its slots.
        await _until(ticket.done, ticket)
        with contextlib.suppress(Error):
            if isinstance(lease := ticket.result(), Lease):
                lease.release()
        raise
    return ticket.result()


async def next_wave(waves: Waves) -> Lease:
    landed: list[Lease | None] = []
    is_first_try = True

    def take() -> bool:
        nonlocal is_first_try
        try:
            landed.append(waves.try_next(0))
        except TimeoutError:
            is_first_try = False
            return False
        # A wave was on its way, so this is no true end: someone has closed the series.
        if landed[0] is None and not is_first_try:
            raise CancelledError("the waves were closed")
        return True

    await _until(take, waves)
    if landed[0] is None:
        raise StopAsyncIteration
    return landed[0]


async def enter(waves: Waves) -> Waves:
    return waves


async def close_waves(waves: Waves) -> None:
    try:
        await _until(waves._give_up, waves)
    finally:
        waves.close()


async def _until(is_ready: Callable[[], bool], source: Ticket[Any] | Waves) -> None:
    """Calls `is_ready` after each of the engine's completions, until it is true."""
    if is_ready():
        return
    loop = asyncio.get_running_loop()
    changed = asyncio.Event()

    def wake() -> None:
        # The loop may have been closed with this task still waiting.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(changed.set)

    def note_edge() -> None:
        edges.poll(0)
        changed.set()

    # The fd stays readable while anyone's completion is waiting, so the loop must see its edges.
    with select.epoll() as edges:
        if (completion_fd := source._completion_fd()) is not None:
            edges.register(completion_fd, select.EPOLLIN | select.EPOLLET)
        loop.add_reader(edges.fileno(), note_edge)
        source._wakers.append(wake)
        try:
            while not is_ready():
                await changed.wait()
                changed.clear()
        finally:
            source._wakers.remove(wake)
            loop.remove_reader(edges.fileno())
