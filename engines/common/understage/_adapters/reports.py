"""The words in which an adapter says what it serves, and how that went."""

from __future__ import annotations

import logging
import multiprocessing.util
from collections.abc import Sequence
from contextlib import suppress

from .._errors import StoppedError
from .._native import Engine, _describe_totals


def in_mib(size: int) -> str:
    return f"{-(-size // (1 << 20))} MiB"


def describe_experts(engine: Engine) -> str:
    return f"{sum(bank.experts for bank in engine.checkpoint.expert_banks)} experts"


def describe_tables(engine: Engine) -> str:
    rows = sum(table.rows for table in engine.checkpoint.tables)
    return f"{rows} table rows with a cache of {in_mib(engine.info.cache_bytes)}"


def log_start_and_end(
    log: logging.Logger, model: object, served: str, engines: Sequence[Engine]
) -> None:
    """For a server: a line now, and the totals when the model is dropped or the process ends."""
    memory = f"{in_mib(sum(engine.info.host_bytes for engine in engines))} on the host"
    if device_bytes := sum(engine.info.device_bytes for engine in engines):
        memory += f" and {in_mib(device_bytes)} on the GPU"
    shares = [f"; {engine._describe_share()}" for engine in engines if engine.info.slot_pools]
    log.info("Understage is serving %s, in %s%s", served, memory, "".join(shares))

    def finish() -> None:
        with suppress(StoppedError):
            log.info("Understage: %s", _describe_totals(engines))
        # A worker exits without dropping its objects, and a disk cache has yet to be written out.
        if multiprocessing.util.is_exiting():
            for engine in engines:
                engine.close()

    # Unlike `weakref.finalize`, this also runs when a forked worker exits.
    multiprocessing.util.Finalize(model, finish, exitpriority=0)
