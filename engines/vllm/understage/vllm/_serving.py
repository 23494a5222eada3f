"""The steps of serving one model on one rank, in the order in which the loader takes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from vllm.config.engram import model_has_engram_layers
from vllm.distributed import get_tp_group

from .._adapters.reports import describe_experts, describe_tables, log_start_and_end
from .._adapters.settings import Settings
from .._adapters.tables import claim_tables, serve_tables
from .._errors import ConfigError, UnsupportedError
from .._native import Checkpoint, Engine, _Config, _divide_in_server
from .._records import ExpertsRole, ExternalTensor
from . import _modes
from ._banks import read_banks
from ._claims import Claims
from ._host import VLLM
from ._modes import LEAVE_EXPERTS, LEAVE_TABLES, LOG
from ._slots import config_for_experts, open_for_experts, spare_bytes

# The part of the plug-in that serves each architecture's tables.
_TABLE_PARTS = {
    "DeepseekV41ForCausalLM": "engram",
    "Qwen4ExpForCausalLM": "qwen",
    "Qwen4ExpForConditionalGeneration": "qwen",
}


class Serving:
    def __init__(self, vllm_config: Any, settings: Settings, folder: Path) -> None:
        """Decides what is served. It refuses what it can before anything is allocated."""
        self.table_engine: Engine | None = None
        self.expert_engine: Engine | None = None
        self._vllm_config = vllm_config
        group = get_tp_group()
        self._rank = group.rank_in_group if group.world_size > 1 else None
        self._config = settings.config
        self._folder = folder
        self._checkpoint = Checkpoint(folder)
        self._tables = self._prepare_tables() if settings.tables else None
        self._experts = self._prepare_experts() if settings.experts else None

        if self._tables is None and self._experts is None:
            raise ConfigError(f"with these understage settings, nothing in {folder} is served")
        settings.check_all_apply(self._tables is not None, self._experts is not None)

    def _prepare_tables(self) -> Any:
        checkpoint, model_config = self._checkpoint, self._vllm_config.model_config
        has_tables = model_has_engram_layers(model_config)
        if not checkpoint.tables:
            if has_tables:
                raise self._not_found("tables", LEAVE_TABLES)
            return None
        part = _TABLE_PARTS.get(model_config.architecture)
        if part is None or not has_tables:
            raise UnsupportedError(
                f"the tables of {model_config.architecture} are not served in vLLM; {LEAVE_TABLES}"
            )
        tables = VLLM.import_part(part)
        _modes.prepare_for_tables(self._vllm_config, is_qwen=part == "qwen")
        if part == "engram":
            _modes.limit_cuda_graphs(self._vllm_config)
        return tables

    def _prepare_experts(self) -> Any:
        model_config = self._vllm_config.model_config
        if not self._checkpoint.expert_banks:
            if model_config.is_moe:
                raise self._not_found("experts", LEAVE_EXPERTS)
            return None
        experts = VLLM.import_part("experts")
        _modes.check_modes_for_experts(self._vllm_config)
        self._claims = Claims(read_banks(self._checkpoint, self._folder, model_config))
        _modes.limit_cuda_graphs(self._vllm_config)
        return experts

    def _not_found(self, part: str, way_out: str) -> UnsupportedError:
        reasons = "; ".join((*self._checkpoint.notes, way_out))
        return UnsupportedError(f"{self._folder} has no {part} that can be served: {reasons}")

    @contextmanager
    def replacing_layers(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in (self._tables, self._experts):
                if part is not None:
                    stack.enter_context(part.replacing())
            yield

    def adopt(self, model: torch.nn.Module) -> None:
        """Takes the model once it is built, and before any weight is loaded."""
        checkpoint, architecture = self._checkpoint, type(model).__name__
        if self._experts is not None:
            layers = self._experts.layers_of(model)
            if len(layers) != len(checkpoint.expert_banks):
                raise UnsupportedError(
                    f"{architecture} has {len(layers)} layers of vLLM's plain RoutedExperts, "
                    f"expected the checkpoint's {len(checkpoint.expert_banks)}; {LEAVE_EXPERTS}"
                )
            for layer in layers:
                layer.claims = self._claims
        if self._tables is not None:
            self._shares = claim_tables(model, checkpoint)
        # So that too little memory is refused before the weights are loaded.
        self._divide_memory(model)

    def _divide_memory(self, model: torch.nn.Module) -> list[_Config]:
        """The settings of each engine that is needed: the tables', and then the experts'."""
        checkpoint, vllm_config = self._checkpoint, self._vllm_config
        configs = []
        if self._tables is not None:
            configs.append(self._config.adapted(serves_experts=False, rank=self._rank))
        if self._experts is not None:
            own = max(layer.local_num_experts for layer in self._experts.layers_of(model))
            configs.append(
                config_for_experts(checkpoint, self._config, vllm_config, own, self._rank)
            )
        return _divide_in_server(checkpoint, configs, spare_bytes(vllm_config))

    def served_tensors(self) -> Iterator[ExternalTensor]:
        for tensor in self._checkpoint.external_tensors():
            roles = self._checkpoint.roles_of(tensor.name)
            is_expert = any(isinstance(role, ExpertsRole) for role in roles)
            if (self._experts if is_expert else self._tables) is not None:
                yield tensor

    def without_served(
        self, weights: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The served tensors are never touched, so none of their bytes is read."""
        for name, tensor in weights:
            role = next(iter(self._checkpoint.roles_of(name)), None)
            if isinstance(role, ExpertsRole):
                is_served = self._experts is not None
                yield name, self._claims.stand_in(name, role, tensor) if is_served else tensor
            elif role is None or self._tables is None:
                yield name, tensor

    def start(self, model: torch.nn.Module) -> None:
        """Takes the model once its dense weights are loaded, which shows what memory is left."""
        parts = []
        configs = self._divide_memory(model)
        if self._tables is not None:
            self.table_engine = serve_tables(self._shares, self._checkpoint, configs[0])
            parts.append(describe_tables(self.table_engine))
        if self._experts is not None:
            self._claims.finish()
            self.expert_engine = open_for_experts(self._checkpoint, configs[-1])
            self._experts.serve(model, self.expert_engine)
            parts.append(describe_experts(self.expert_engine))

        engines = [each for each in (self.table_engine, self.expert_engine) if each is not None]
        log_start_and_end(LOG, model, " and ".join(parts), engines)
