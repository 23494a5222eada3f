"""The load format `understage`: vLLM's loader of safetensors, less the tables and the experts.

Every vLLM process imports this, so the rest of the plug-in is imported only when it is asked for.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from vllm.model_executor.model_loader import default_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .._errors import UnsupportedError
from ._host import FILE_ITERATORS, VLLM

if TYPE_CHECKING:
    from ._serving import Serving


class Loader(DefaultModelLoader):
    serving: Serving | None = None

    def __init__(self, load_config: Any) -> None:
        VLLM.check_version()
        VLLM.check_names("loader")
        load_config = copy.copy(load_config)
        load_config.load_format = "safetensors"
        # By default, vLLM reads whole files ahead if they are on a network file system.
        load_config.safetensors_load_strategy = "lazy"
        super().__init__(load_config)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        from .._adapters.large_files import table_tensors, without_large_mappings
        from .._adapters.settings import read_settings
        from ._modes import LOG, check_modes
        from ._serving import Serving

        if _is_draft(vllm_config, model_config, prefix):
            LOG.info("Understage leaves the draft model to vLLM")
            loader = DefaultModelLoader(self.load_config)
            tables = table_tensors(self._folder_of(model_config))
            with without_large_mappings(default_loader, FILE_ITERATORS, tables):
                return loader.load_model(vllm_config, model_config, prefix)
        extra = vllm_config.additional_config
        given = extra.get("understage", {}) if isinstance(extra, dict) else {}
        settings = read_settings(given, with_experts=True)
        check_modes(vllm_config)
        self.serving = Serving(vllm_config, settings, Path(self._folder_of(model_config)))
        model = super().load_model(vllm_config, model_config, prefix)
        self.serving.start(model)
        return model

    def create_model(
        self, vllm_config: Any, model_config: Any, prefix: str = ""
    ) -> torch.nn.Module:
        serving = self._started()
        with serving.replacing_layers():
            model = super().create_model(vllm_config, model_config, prefix)
        serving.adopt(model)
        return model

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        from .._adapters.large_files import without_large_mappings

        serving = self._started()
        with without_large_mappings(default_loader, FILE_ITERATORS, serving.served_tensors()):
            return serving.without_served(super()._get_weights_iterator(source))

    def reload_model(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise UnsupportedError("--load-format understage cannot reload weights; restart vLLM")

    def _folder_of(self, model_config: Any) -> str:
        # This downloads a model that is named by its id on the Hub.
        folder, *_ = self._prepare_weights(
            model_config.model,
            subfolder=None,
            revision=model_config.revision,
            fall_back_to_pt=False,
            allow_patterns_overrides=None,
        )
        return str(folder)

    def _started(self) -> Serving:
        if self.serving is None:
            raise UnsupportedError("--load-format understage loads only a model that it builds")
        return self.serving


def _is_draft(vllm_config: Any, model_config: Any, prefix: str) -> bool:
    """A draft for speculative decoding inherits its target's load format."""
    if prefix or model_config is not vllm_config.model_config:
        return True
    # Some drafts have a configuration of their own. With n-gram drafts, the two models are one.
    speculative = vllm_config.speculative_config
    return (
        speculative is not None
        and model_config is speculative.draft_model_config
        and model_config is not speculative.target_model_config
    )
