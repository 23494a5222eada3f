"""vLLM's layer of routed experts, without their weights. vLLM still routes, and sums the ranks."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .._adapters.routers import find_router
from .._errors import CheckpointError, UnsupportedError
from .._native import Engine
from ._banks import Bank
from ._claims import Claims
from ._host import VLLM, replacing_layer
from ._kernels import ACTIVATIONS
from ._modes import LEAVE_EXPERTS
from ._waves import WaveRunner


class _Method(FusedMoEMethodBase):
    def create_weights(self, layer: ServedExperts, weight_loader: Any, **_sizes: Any) -> None:
        """Models look parameters up by name to find their loader, so there are empty ones."""
        for matrix in ("w13_weight", "w2_weight"):
            for suffix in ("", "_scale", "_scale_inv"):
                parameter = torch.nn.Parameter(torch.empty(0), requires_grad=False)
                parameter.weight_loader = weight_loader
                layer.register_parameter(matrix + suffix, parameter)

    def get_fused_moe_quant_config(self, layer: ServedExperts) -> None:
        return None

    def apply(
        self,
        layer: ServedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: object,
    ) -> torch.Tensor:
        """vLLM's runner has computed any shared experts already."""
        out = x.new_empty(x.shape)
        layer.waves.run(x, topk_weights, topk_ids, out)
        return out


class ServedExperts(RoutedExperts):
    claims: Claims
    bank: Bank | None = None
    waves: WaveRunner

    def _get_quant_method(self, prefix: str, quant_config: object, moe_config: Any) -> _Method:
        activation = moe_config.activation.value
        swiglu = (moe_config.swiglu_limit, moe_config.swiglu_alpha, moe_config.swiglu_beta)
        for feature, is_used in {
            f"the activation {activation}": activation not in ACTIVATIONS,
            "a clamped or scaled SwiGLU": swiglu != (None, None, None),
            "biases": moe_config.has_bias,
            "routing weights on its input": self.apply_router_weight_on_input,
            "shared experts fused in": self.expert_map_manager.num_fused_shared_experts > 0,
        }.items():
            if is_used:
                raise UnsupportedError(
                    f"{prefix} has {feature}, which served experts cannot have; {LEAVE_EXPERTS}"
                )
        return _Method(moe_config)

    def weight_loader(
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        is_scale = param is not self.w13_weight and param is not self.w2_weight
        bank = self.claims.claim(self.layer_name, loaded_weight, shard_id, expert_id, is_scale)
        if self.bank is None:
            self._check_sizes(bank)
            self.bank = bank
        elif bank is not self.bank:
            layers = f"{self.bank.stored.layer} and {bank.stored.layer}"
            raise UnsupportedError(f"vLLM gives {self.layer_name} the experts of layers {layers}")
        return True

    # Some models pass `shard_id` and `expert_id` only to a loader that has this mark.
    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def _check_sizes(self, bank: Bank) -> None:
        down = next(plane for plane in bank.stored.planes if plane.name == "down")
        stored = [bank.stored.experts, *down.shape]
        expected = [self.global_num_experts, self.hidden_size, self.intermediate_size_per_partition]
        if stored != expected:
            raise CheckpointError(
                f"tensor {down.tensor} is of experts with the shape {stored}, but "
                f"{self.layer_name} expects {expected}"
            )

    def own_experts(self) -> torch.Tensor:
        """For each expert, whether this rank computes it."""
        if self.expert_map is None:
            return torch.ones(self.global_num_experts, dtype=torch.bool, device="cpu")
        return self.expert_map.cpu() >= 0


def replacing() -> AbstractContextManager[None]:
    return replacing_layer(ServedExperts)


def layers_of(model: torch.nn.Module) -> list[ServedExperts]:
    return [module for module in model.modules() if isinstance(module, ServedExperts)]


def serve(model: torch.nn.Module, engine: Engine) -> None:
    previous = None
    for name, runner in model.named_modules():
        if not isinstance(runner, MoERunner):
            continue
        layer = runner.routed_experts
        layer.waves = WaveRunner(engine, layer.bank, layer.activation, layer.own_experts())
        if runner.shared_experts is not None:
            # A graph cannot break for the routed experts while these run on a second stream.
            VLLM.check_attributes(runner.shared_experts, "_stream")
            runner.shared_experts._stream = None
        router = find_router(model, name, layer.global_num_experts, layer.hidden_size)
        # A quantised router cannot be applied as a plain matrix.
        if previous is not None and router is not None and router.weight.dtype.itemsize > 1:
            previous.next_router = (layer.waves, router)
        previous = layer.waves
