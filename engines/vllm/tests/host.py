"""Loads a model as `vllm serve` does, on the CPU, with the makers' wheel.

That wheel has no compiled kernels for the CPU. The few that loading and routing would call have
stand-ins here, in plain torch.
"""

import json
import shlex
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
from triton.runtime.interpreter import InterpreterBuilder
from vllm.compilation import breakable_cudagraph
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM
from vllm.model_executor.models.nemotron_h import NemotronHForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.models.deepseek_v41 import DeepseekV41ForCausalLM
from vllm.models.deepseek_v41.nvidia import model as deepseek
from vllm.models.qwen4_exp import Qwen4ExpForConditionalGeneration
from vllm.utils.argparse_utils import FlexibleArgumentParser

# vLLM would otherwise start a process to inspect each of these classes of its own.
for _model in (
    DeepseekV41ForCausalLM,
    GraniteMoeForCausalLM,
    NemotronHForCausalLM,
    Qwen3MoeForCausalLM,
    Qwen4ExpForConditionalGeneration,
):
    ModelRegistry.register_model(_model.__name__, _model)

_SMALL = "--skip-tokenizer-init --language-model-only --max-model-len 256 --max-num-seqs 8"


def _use_plain_linear(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


def _route(weights, ids, _token_expert_indices, logits, renormalize, *_options, **_more):
    best = logits.float().softmax(dim=-1).topk(weights.shape[-1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def _load_with_mask(
    builder, pointers, mask, *arguments, _stock=InterpreterBuilder.create_masked_load
):
    """Triton 3.9's interpreter makes integers of some masks, and then refuses them."""
    mask.data = mask.data.astype(bool)
    return _stock(builder, pointers, mask, *arguments)


InterpreterBuilder.create_masked_load = _load_with_mask
layer_utils.dispatch_cpu_unquantized_gemm = _use_plain_linear
mock.patch("vllm._custom_ops.topk_softmax", _route).start()
# Where vLLM loads the experts itself, they are not repacked for its kernels.
UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None


@cache
def _parser():
    # This also loads the plug-ins, by their entry points.
    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(folder, flags="", load_format="understage", **settings):
    arguments = ["--model", str(folder), "--load-format", load_format]
    arguments += ["--additional-config", json.dumps({"understage": settings})]
    arguments += shlex.split(f"{_SMALL} {flags}")
    return EngineArgs.from_cli_args(_parser().parse_args(arguments)).create_engine_config()


def join_group(config, rendezvous, rank=0):
    ranks = config.parallel_config.world_size
    with set_current_vllm_config(config):
        init_distributed_environment(ranks, rank, f"file://{rendezvous}", rank, "gloo")
        initialize_model_parallel(ranks)


def load(config):
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config):
        model = loader.load_model(config, config.model_config)
    serving = getattr(loader, "serving", None)
    return SimpleNamespace(
        config=config,
        model=model,
        loader=loader,
        tables=serving and serving.table_engine,
        experts=serving and serving.expert_engine,
    )


def modules_of(loaded, kind):
    return [module for module in loaded.model.modules() if isinstance(module, kind)]


@contextmanager
def stepping(loaded):
    with (
        set_current_vllm_config(loaded.config),
        set_forward_context(None, loaded.config),
        torch.inference_mode(),
    ):
        yield


class _Absent(torch.nn.Module):
    swa_cache_layer = SimpleNamespace(prefix="")
    experts = n_redundant_experts = None

    def __init__(self, *_arguments, **_options):
        super().__init__()


@contextmanager
def deepseek_without_gpu(folder):
    """V4.1's attention and MoE cannot even be built without a GPU, so its layers go without."""
    tokenizer = mock.patch(
        "vllm.models.deepseek_v41.common.engram.build_compressed_token_map",
        return_value=(folder.model.token_map.tolist(), folder.model.compressed_vocab_size),
    )
    with (
        tokenizer,
        mock.patch("transformers.AutoTokenizer.from_pretrained"),
        mock.patch("torch.cuda.Stream"),
        mock.patch.object(deepseek, "_select_dsv4_attn_cls", return_value=_Absent),
        mock.patch.object(deepseek, "DeepseekV4MoE", _Absent),
        mock.patch.object(deepseek.DeepseekV41LLMForCausalLM, "set_moe_parameters"),
        mock.patch.object(deepseek.DeepseekV4Model, "get_expert_mapping"),
    ):
        yield


@contextmanager
def capturing():
    """vLLM's breakable capture, around CUDA graphs that record nothing. It replays the breaks."""
    with (
        mock.patch("torch.cuda.CUDAGraph"),
        mock.patch.object(breakable_cudagraph, "weak_ref_tensor", lambda tensor: tensor),
        breakable_cudagraph.BreakableCUDAGraphCapture() as capture,
    ):
        yield capture
