"""The exceptions. A message names the file, tensor or setting at fault."""

from __future__ import annotations


class Error(Exception):
    """The base of the others."""

    errno: int | None = None
    """The operating system's number for the cause, if it gave one."""
    filename: str | None = None
    """The file at fault, if there is one."""


class CheckpointError(Error):
    """The checkpoint is damaged, inconsistent or in a form that is not served."""


class InvalidRowError(CheckpointError):
    """A row holds a code that has no finite value."""


class UnsupportedError(CheckpointError):
    """An adapter or plug-in does not run this model, quantisation or operation."""


class ConfigError(Error, ValueError):
    """A setting or pipeline is wrong."""


class RequestError(Error, ValueError):
    """The request is wrong."""


class BusyError(Error):
    """The engine has no room now. Take a ticket's result or release a lease, then try again."""


class CancelledError(Error):
    """The request was cancelled."""


class CapacityError(Error):
    """The memory plan is over its budget, or the slots cannot hold the experts asked for."""


class SlotsBusyError(CapacityError):
    """Others are holding the slots now. An acquire with any other CapacityError can never fit."""


class ReadError(Error, OSError):
    """A file could not be opened or read."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        # Our attributes hide OSError's, which would take the message's place once they are set.
        # Those that OSError has found among the arguments still show.
        self.errno = vars(OSError)["errno"].__get__(self)
        self.filename = vars(OSError)["filename"].__get__(self)


class DirectIoError(ReadError):
    """Direct I/O is required, and the file system does not provide it."""


class DeviceError(Error):
    """CUDA is missing, or a call to it failed."""


class StoppedError(Error):
    """The engine has closed or failed, or was opened before this process forked."""


# Tracebacks and pickles then use the public names.
for _class in [each for each in globals().values() if isinstance(each, type)]:
    _class.__module__ = "understage"
