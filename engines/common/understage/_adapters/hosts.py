"""Checks that a server is a release that its plug-in was written for.

Most of the names that a plug-in uses are private, and move between releases. If a method that we
override were renamed, ours would never be called, and nothing else would notice.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._errors import UnsupportedError


@dataclass(frozen=True)
class Host:
    name: str
    release: str
    """The major and minor version that is supported."""
    names: Mapping[str, Mapping[str, tuple[str, ...]]]
    """For each part of the plug-in: the host's modules that it needs, and the names in them."""
    user: str = "--load-format understage"
    """What needs it, in messages."""

    @property
    def version(self) -> str:
        return str(importlib.import_module(self.name.lower()).__version__)

    def check_version(self) -> None:
        if self.version.split(".")[:2] != self.release.split("."):
            raise UnsupportedError(
                f"{self.user} needs {self.name} {self.release}, found {self.version}"
            )

    def check_names(self, part: str) -> None:
        for module, names in self.names[part].items():
            for name in names:
                try:
                    functools.reduce(getattr, name.split("."), importlib.import_module(module))
                except (ImportError, AttributeError) as cause:
                    raise self._missing(f"{module}.{name}") from cause

    def import_part(self, part: str) -> Any:
        """A part subclasses the host's classes for one model, and is imported only for that."""
        self.check_names(part)
        return importlib.import_module(f"understage.{self.name.lower()}._{part}")

    def check_attributes(self, instance: object, *names: str) -> None:
        """For the names that exist only once one of the host's constructors has run."""
        for name in names:
            if not hasattr(instance, name):
                raise self._missing(f"{name} in its {type(instance).__name__}")

    def _missing(self, name: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.user} needs {name}, which this {self.name} {self.version} lacks"
        )


def refuse(modes: Mapping[str, bool], way_out: str | None = None) -> None:
    """Raises if any of the modes is in use, and names all that are."""
    if used := [mode for mode, is_used in modes.items() if is_used]:
        message = f"--load-format understage does not support {', '.join(used)}"
        raise UnsupportedError(f"{message}; {way_out}" if way_out else message)


@contextmanager
def rebinding(module: object, name: str, replacement: object) -> Iterator[None]:
    """Meanwhile, the host's code in `module` finds `replacement` under that name."""
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)
