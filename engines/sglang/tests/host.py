"""Loads a model as `sglang serve` does, on the CPU, with the makers' wheel.

That wheel comes without its compiled kernels, so what cannot be built without them is left out.
"""

import importlib.util
import json
import os
import pkgutil
import shlex
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

# SGLang would import each of its hundreds of models.
_MODELS = os.path.join(os.path.dirname(importlib.util.find_spec("sglang").origin), "srt/models")
_others = {each.name for each in pkgutil.iter_modules([_MODELS])} - {"qwen4_exp", "deepseek_v4"}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_others)

from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.layers import engram  # noqa: E402
from sglang.srt.layers.dp_attention import initialize_dp_attention  # noqa: E402
from sglang.srt.model_executor.model_runner_components import load_model_utils  # noqa: E402
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (  # noqa: E402
    breakable_cuda_graph,
)
from sglang.srt.model_loader.loader import get_model_loader  # noqa: E402
from sglang.srt.models import deepseek_v4  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.runtime_context import SpawnRanks, publish  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

_SMALL = "--device cpu --skip-tokenizer-init --disable-radix-cache --context-length 256"
BREAKABLE = "--cuda-graph-backend-decode breakable"


class _Absent(torch.nn.Module):
    def __init__(self, *_arguments, **_options):
        super().__init__()


mock.patch.dict("sys.modules", {"vllm": mock.Mock(), "vllm._custom_ops": mock.Mock()}).start()
deepseek_v4.MQALayer = deepseek_v4.deepseek_v2.DeepseekV2MoE = _Absent
deepseek_v4.DeepseekV4ForCausalLM.post_load_weights = lambda *_, **__: None
deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels = lambda _: None
load_plugins()


def configure(folder, flags=BREAKABLE, load_format="understage", rank=0, **settings):
    """Makes these the process's server arguments, and returns them."""
    arguments = ["--model-path", str(folder), "--load-format", load_format]
    if settings:
        arguments += ["--model-loader-extra-config", json.dumps({"understage": settings})]
    server_args = prepare_server_args(arguments + shlex.split(f"{_SMALL} {flags}"))
    publish(server_args, role="scheduler", ranks=SpawnRanks(rank))
    return server_args


def join_group(server_args, rendezvous, rank=0, ranks=1):
    parallel_state.init_distributed_environment(ranks, rank, f"file://{rendezvous}", rank, "gloo")
    stock = parallel_state.init_model_parallel_group

    def over_gloo(*arguments, **options):
        return stock(*arguments, **{**options, "use_pynccl": False, "use_custom_allreduce": False})

    with mock.patch.object(parallel_state, "init_model_parallel_group", over_gloo):
        parallel_state.initialize_model_parallel()
    initialize_dp_attention(server_args=server_args)


def load(server_args):
    config = ModelConfig.from_server_args(server_args)
    loader = get_model_loader(load_model_utils.build_model_selection_load_config(None), config)
    model = loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))
    return SimpleNamespace(model=model, loader=loader, engine=getattr(loader, "engine", None))


def load_deepseek(folder, *arguments, **options):
    token_map = (folder.model.token_map.tolist(), folder.model.compressed_vocab_size)
    with (
        mock.patch.object(engram, "_quant_config_to_dict", return_value=folder.quantization_config),
        mock.patch.object(engram, "get_tokenizer"),
        mock.patch.object(engram, "build_compressed_token_map", return_value=token_map),
    ):
        return load(configure(folder.path, *arguments, **options))


def modules_of(loaded, kind):
    return [module for module in loaded.model.modules() if isinstance(module, kind)]


@contextmanager
def capturing():
    """Gives the list of the calls that a breakable graph would make between its segments."""
    breaks = []
    recorder = mock.Mock(register_eager_call=breaks.append, retain_for_replay=lambda value: value)
    with breakable_cuda_graph.use_breakable_capture_recorder(recorder):
        yield breaks
