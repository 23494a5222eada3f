"""The load format `understage`: SGLang's loader of safetensors, less the tables."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch

from sglang.srt.arg_groups.engram_config import EngramConfig
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.model_loader import loader as stock_loading
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_exec, get_memory, get_model, get_parallel

from .._adapters.hosts import refuse
from .._adapters.large_files import table_tensors, without_large_mappings
from .._adapters.reports import describe_tables, log_start_and_end
from .._adapters.settings import read_settings
from .._adapters.tables import claim_tables, serve_tables
from .._errors import UnsupportedError
from .._native import Checkpoint, Engine
from ._host import FILE_ITERATORS, SGLANG

LOG = logging.getLogger("understage")
# The part of the plug-in that serves each architecture's tables.
# SGLang runs DeepSeek V4.1 as DeepseekV4ForCausalLM.
_PARTS = {"DeepseekV4ForCausalLM": "engram", "Qwen4ExpForConditionalGeneration": "qwen"}


def loader_class(load_config: Any) -> type[Loader]:
    # The weight cache would replace the loader, whichever was asked for.
    refuse({"--weight-cache-mode": load_config.weight_cache_mode != "off"})
    return Loader


class Loader(DefaultModelLoader):
    engine: Engine | None = None

    def __init__(self, load_config: Any) -> None:
        load_config = copy.copy(load_config)
        load_config.load_format = LoadFormat.SAFETENSORS
        extra = load_config.model_loader_extra_config = dict(load_config.model_loader_extra_config)
        self._settings = read_settings(extra.pop("understage", {}), with_experts=False)
        self._settings.check_all_apply(has_tables=True, has_experts=False)
        super().__init__(load_config)

    def load_model(self, *, model_config: Any, device_config: Any) -> torch.nn.Module:
        if model_config.is_draft_model:
            LOG.info("Understage leaves the draft model to SGLang")
            loader = DefaultModelLoader(self.load_config)
            tables = table_tensors(self._folder_of(model_config))
            with without_large_mappings(stock_loading, FILE_ITERATORS, tables):
                return loader.load_model(model_config=model_config, device_config=device_config)
        _check_modes(device_config.device_type)
        return super().load_model(model_config=model_config, device_config=device_config)

    def construct_model(self, *, model_config: Any, device_config: Any) -> torch.nn.Module:
        [architecture, *_] = model_config.hf_config.architectures
        if architecture not in _PARTS:
            raise UnsupportedError(
                f"--load-format understage serves the tables of {list(_PARTS)}, not {architecture}"
            )
        self._part = SGLANG.import_part(_PARTS[architecture])
        folder = self._folder_of(model_config)
        checkpoint = Checkpoint(folder)
        if not checkpoint.tables:
            reasons = "".join(f"; {note}" for note in checkpoint.notes)
            raise UnsupportedError(f"{folder} has no table that can be served{reasons}")

        with self._part.replacing(model_config.hf_text_config):
            model = super().construct_model(model_config=model_config, device_config=device_config)
        parallel = get_parallel()
        rank = parallel.tp_rank if parallel.tp_size > 1 else None
        config = self._settings.config.adapted(serves_experts=False, rank=rank)
        self.engine = serve_tables(claim_tables(model, checkpoint), checkpoint, config)
        log_start_and_end(LOG, model, describe_tables(self.engine), [self.engine])
        return model

    def _folder_of(self, model_config: Any) -> str:
        # This downloads a model that is named by its id on the Hub.
        folder, *_ = self._prepare_weights(
            model_config.model_path, model_config.revision, fall_back_to_pt=False
        )
        return str(folder)

    def _get_weights_iterator(
        self, *arguments: Any, **options: Any
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The tables' tensors are never touched, so none of their bytes is read."""
        if self.engine is None:
            raise UnsupportedError("--load-format understage cannot reload weights; restart SGLang")
        tensors = self.engine.checkpoint.external_tensors()
        served = [tensor for tensor in tensors if self._part.is_of_table(tensor.name)]
        with without_large_mappings(stock_loading, FILE_ITERATORS, served):
            weights = super()._get_weights_iterator(*arguments, **options)
        return ((name, tensor) for name, tensor in weights if not self._part.is_of_table(name))


def _check_modes(device: str) -> None:
    parallel, model, execution = get_parallel(), get_model(), get_exec()
    refuse(
        {
            f"the device {device}": device not in ("cuda", "cpu"),
            "ROCm": torch.version.hip is not None,
            "--pp-size above 1": parallel.pp_size > 1,
            "data-parallel attention": parallel.attn_dp_size > 1,
            "context parallelism": parallel.attn_cp_size > 1,
            "--engram-config": execution.offload.engram_config not in (None, EngramConfig()),
            "--enable-hi-engram": get_memory().enable_hi_engram,
            "--ple-offload-backend": execution.offload.ple_offload_backend != "pinned",
            "--modelopt-quant": bool(model.modelopt_quant),
            "--weight-loader-disable-mmap": model.weight_loader_disable_mmap,
            "--weight-loader-prefetch-checkpoints": model.weight_loader_prefetch_checkpoints,
        }
    )
    # The ids are needed on the host in mid-step, and a full graph cannot stop for that.
    for phase in ("decode", "prefill"):
        flag = f"--cuda-graph-backend-{phase}"
        is_full = execution.graph.cuda_graph_config[phase].backend == "full"
        refuse({f"{flag} full": is_full}, f"give {flag} breakable, or disabled")
