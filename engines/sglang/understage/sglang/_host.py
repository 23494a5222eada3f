"""The release of SGLang that is supported, and the names in it that the plug-in relies on."""

from __future__ import annotations

from .._adapters.hosts import Host

FILE_ITERATORS = (
    "safetensors_weights_iterator",
    "buffered_multi_thread_safetensors_weights_iterator",
)
_GRAPHS = "sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.breakable_cuda_graph"
_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "loader": {
        _GRAPHS: ("eager_on_graph",),
        "sglang.srt.arg_groups.engram_config": ("EngramConfig",),
        "sglang.srt.model_loader.loader": (
            *FILE_ITERATORS,
            "DefaultModelLoader._get_weights_iterator",
            "DefaultModelLoader._prepare_weights",
            "DefaultModelLoader.construct_model",
        ),
        "sglang.srt.runtime_context": ("get_exec", "get_memory", "get_model", "get_parallel"),
    },
    "qwen": {
        "sglang.srt.models.qwen4_exp": (
            "Qwen4ExpNGramEmbedding._embed_ngram_ids",
            "Qwen4ExpPinnedHostEmbedding",
        ),
    },
    "engram": {
        "sglang.srt.layers.engram": (
            "EngramEmbedding.finish_load",
            "EngramEmbedding.shared_host_table_without_ats",
        ),
    },
}
SGLANG = Host("SGLang", "1.0", _NAMES)
