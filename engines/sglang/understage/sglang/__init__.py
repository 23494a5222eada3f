"""A plug-in for SGLang that leaves n-gram tables on disk.

    sglang serve --model-path MODEL --load-format understage --cuda-graph-backend-decode breakable

SGLang finds it by its entry point. It changes nothing in a model that has another load format.
"""

import functools as _functools
import typing as _typing

__all__: list[str] = []


@_functools.cache
def _register() -> None:
    """Adds the load format `understage`. SGLang calls this in each of its processes.

    SGLang only logs a plug-in's failure. It then refuses the format, which it does not know.
    """
    from sglang.srt.arg_groups.choices import add_load_format_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.configs.load_config.LoadConfig._verify_load_format"
    HookRegistry.register(target, _choose_loader, HookType.BEFORE)
    add_load_format_choices(["understage"])


def _choose_loader(load_config: _typing.Any) -> None:
    """SGLang has a fixed list of formats, but takes a loader's class in the place of one."""
    if load_config.load_format == "understage":
        from ._host import SGLANG

        SGLANG.check_version()
        load_config.load_format = SGLANG.import_part("loader").loader_class(load_config)
