"""Turns the memory figure, which is for the whole process, into the engine's settings."""

from __future__ import annotations

import bisect
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._adapters.reports import in_mib
from .._errors import CapacityError, ConfigError
from .._native import Checkpoint, plan, usable_host_bytes

MIB = 1 << 20
# The context and the activations get this, and one byte in so many of what the weights leave.
_MIN_WORKING_BYTES = 64 * MIB
_WORKING_SHARE = 16


@dataclass(frozen=True)
class Budget:
    """A division of the memory that the slots go to."""

    total: int
    """The figure, or less if less is free."""
    taken: int
    """By the program and the dense weights."""
    scratch: int
    """For matrices that are decoded."""

    @staticmethod
    def now(
        memory: int | None, device: torch.device, unloaded: int, scratch: int, elsewhere: int = 0
    ) -> Budget:
        """`unloaded` is the bytes of dense weights that are yet to come, and `elsewhere` those that
        another process of the program holds.
        """
        used = process_bytes("self", "VmRSS") + elsewhere
        if device.type == "cuda":
            used += torch.cuda.memory_reserved(device)
        limits = [memory, None if (free := _free_bytes(device)) is None else used + free]
        if limits == [None, None]:
            raise ConfigError("the free memory cannot be found; give memory")
        return Budget(min(each for each in limits if each is not None), used + unloaded, scratch)

    @property
    def working(self) -> int:
        return _MIN_WORKING_BYTES + self.scratch + max(0, self.total - self.taken) // _WORKING_SHARE

    @property
    def for_engine(self) -> int:
        return max(1, self.total - self.taken - self.working)

    def min_total(self, engine_bytes: int) -> int:
        """It allows for a little more being resident next time."""
        left = engine_bytes + _MIN_WORKING_BYTES + self.scratch
        return self.taken + left + left // (_WORKING_SHARE - 1) + 32 * MIB


def process_bytes(process: int | str, key: str) -> int:
    """A figure of /proc's, such as VmRSS."""
    status = Path(f"/proc/{process}/status").read_bytes()
    match = re.search(rb"^%b:\s*(\d+) kB" % key.encode(), status, re.MULTILINE)
    return int(match[1]) * 1024 if match else 0


def _free_bytes(device: torch.device) -> int | None:
    """This rank's share."""
    # An integrated GPU uses the host's memory, and its driver counts the page cache as taken.
    if device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated:
        free: int = torch.cuda.mem_get_info(device)[0]
        return free
    usable = usable_host_bytes()
    return None if usable is None else usable // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_sized(checkpoint: Checkpoint, settings: dict[str, Any]) -> bool:
    """Whether the user's settings say enough, so that no figure is needed."""
    if settings["slots"] is not None or not checkpoint.expert_banks:
        return True
    try:
        planned = plan(checkpoint, **settings)
    except ConfigError:
        return False
    return planned.slot_bytes > 0 and planned.refusal is None


def within(
    budget: Budget, checkpoint: Checkpoint, settings: dict[str, Any], ranks: int
) -> dict[str, Any]:
    """The settings, with the engine's share of the budget. Refuses a budget that is too small."""

    def fits(**changes: int) -> bool:
        try:
            plan(checkpoint, **{**settings, **changes})
        except CapacityError:
            return False
        return True

    if not fits(memory=budget.for_engine):
        _refuse(budget, checkpoint, settings, fits)
    settings = {**settings, "memory": budget.for_engine}
    if settings["slots"] is None and settings["config"] is None and checkpoint.expert_banks:
        # With a slot for every expert there is no miss to make cheap, so the slots are packed.
        own_experts = -(-max(bank.experts for bank in checkpoint.expert_banks) // ranks)
        if fits(slots=own_experts):
            settings["slots"] = own_experts
    return settings


def _refuse(budget: Budget, checkpoint: Checkpoint, settings: dict[str, Any], fits: Any) -> None:
    sizes = range(MIB, 1 << 44, MIB)
    # If another setting is what does not fit, this names it.
    plan(checkpoint, **{**settings, "memory": sizes[-1]})
    needed = sizes[bisect.bisect_left(sizes, True, key=lambda size: fits(memory=size))]
    raise CapacityError(
        f"{in_mib(budget.total)} of memory is given or free, expected at least "
        f"{in_mib(budget.min_total(needed))}: the program and the dense weights take "
        f"{in_mib(budget.taken)}, and the experts and tables need {in_mib(needed)}"
    )
