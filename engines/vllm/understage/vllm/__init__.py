"""A plug-in for vLLM that leaves n-gram tables and routed experts on disk.

    vllm serve MODEL --load-format understage

vLLM finds it by its entry point. It changes nothing in a model that has another load format.
"""

import functools as _functools
import logging as _logging

__all__: list[str] = []


@_functools.cache
def _register() -> None:
    """Adds the load format `understage`. vLLM calls this in each of its processes."""
    try:
        from vllm.model_executor.model_loader import register_model_loader

        from ._loader import Loader
    except ImportError as cause:
        # An exception would stop vLLM even for a user who has not asked for this format.
        _logging.getLogger("understage").warning(
            "--load-format understage is not available in this vLLM: %s", cause
        )
        return
    register_model_loader("understage")(Loader)
