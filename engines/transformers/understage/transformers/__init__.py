"""transformers models whose n-gram tables and routed experts stay on disk."""

from ._load import engine_of, load

__all__ = ["engine_of", "load"]
