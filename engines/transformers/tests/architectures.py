"""A tiny random model of every mixture-of-experts architecture that transformers has."""

import dataclasses
import re
from importlib.util import find_spec
from pathlib import Path

import bundled

VOCABULARY = 512
_EXPERTS = 8
_SIZES = {
    4: "num_hidden_layers n_layers",
    2: """num_attention_heads num_key_value_heads n_heads num_heads num_experts_per_tok moe_topk
        moe_k top_k_experts num_experts_per_token moe_top_k n_group index_n_heads index_num_heads
        linear_num_heads linear_num_key_heads linear_num_value_heads swa_num_attention_heads
        swa_num_key_value_heads num_sliding_attention_heads num_layers num_decoder_layers o_groups
        encoder_layers decoder_layers encoder_attention_heads decoder_attention_heads
        zero_expert_num num_global_key_value_heads""",
    1: "topk_group first_k_dense_replace num_dense_layers depth",
    _EXPERTS: "n_routed_experts num_experts num_local_experts moe_num_experts",
    32: """moe_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input kv_lora_rank
        q_lora_rank o_lora_rank hc_lowrank router_hidden_size""",
    48: """intermediate_size dense_intermediate_size ffn_hidden_size first_dense_intermediate_size
        intermediate_size_mlp mlp_only_intermediate_size moe_shared_expert_intermediate_size
        share_expert_dim shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim""",
    128: """hidden_size d_model out_hidden_size moe_hidden_size projector_hidden_size
        text_hidden_size adapter_in_dim adapter_input_size
        adapter_out_dim projection_dim projection_intermediate_size output_proj_dims""",
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# What a family needs besides, for whichever of its configs has the key.
_GEMMA = {"num_experts": _EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_QWEN_INDEXER = {
    name: value
    for name, value in bundled.vectors("qwen-tiny-config")["text_config"].items()
    if name.startswith("indexer_")
}
_NGRAMS = {"ple_layer_ids": [2], "ngram_vocab_size_base": 200, "split_ngram_parts": 4}
_CHANGES = {
    "bailing_hybrid": {"layer_group_size": 2, "expert_swiglu_limit_list": [7.0] * 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_ocr2": {"num_experts_per_tok": 2, "mlp_layer_types": ["dense", *["sparse"] * 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": _GEMMA,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_routed_experts": _EXPERTS, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "dots3_note": {"vision_config": {"pyramid_num_routed": [-1] * 4}},
    "ernie4_5_vl_moe": {"hidden_size": 256, "moe_intermediate_size": [32, 16]},
    "gemma4": {**_GEMMA, "enable_moe_block": True},
    "glm4v_moe": {"hidden_size": 256},
    "granitemoehybrid": {
        **_HYBRID,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "hunyuan_v1_moe": {"head_dim": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"mamba_num_heads": 8, "ssm_state_size": 16, "chunk_size": 16},
    "nllb_moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp": {**_NGRAMS, **_QWEN_INDEXER, "head_dim": 32, "eos_token_id": 1},
    "qwen4_moe": {**_NGRAMS, "eos_token_id": 1},
    "step3p7": {"sliding_window": 16, "swiglu_limits": [7.0] * 4},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
}
_MODEL_TYPES = {"inkling": "inkling_text", "nllb_moe": "nllb-moe"}
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForMultimodalLM",
    "AutoModelForTokenClassification",
)


def _families(pattern):
    """This reads the source, so that collecting the tests imports neither it nor torch."""
    if (spec := find_spec("transformers")) is None:
        return []
    files = sorted(Path(spec.origin).parent.glob("models/*/modeling_*.py"))
    return [path.parent.name for path in files if re.search(pattern, path.read_bytes())]


ON_REGISTRY = _families(rb"\n@use_experts_implementation")
# The last is a backbone for poses, whose experts are chosen by the data set.
OFF_REGISTRY = sorted(
    set(_families(rb"\nclass \w*(Experts|MoE|Moe|SparseMLP)\w*\("))
    - {*ON_REGISTRY, "vitpose_backbone"}
)


def _settings(default, changes, is_language):
    settings = {}
    for name in (field.name for field in dataclasses.fields(default)):
        value = vars(default).get(name)
        if hasattr(value, "sub_configs"):
            is_own = is_language and not re.search("vision|audio|sam|code2wav", name)
            own = _settings(value, changes, is_own)
            settings[name] = {"model_type": value.model_type, **own, **changes.get(name, {})}
        elif is_language and name in changes:
            settings[name] = changes[name]
        elif re.search("token_(id|index)$", name) and value is not None:
            settings[name] = 0 if name == "pad_token_id" else VOCABULARY - 1
        elif name == "decoder_dim":
            settings[name] = 64
        elif name == "hidden_sizes":
            settings[name] = [16] * len(value)
        elif name in _SMALL and isinstance(value, int):
            settings[name] = _SMALL[name]
    return settings


def build(family, **changes):
    import torch
    import transformers

    model_type = _MODEL_TYPES.get(family, family)
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(
        **_settings(config_class(), {**_CHANGES.get(family, {}), **changes}, True)
    )
    classes = (getattr(transformers, name) for name in _AUTO_CLASSES)
    auto_class = next(each for each in classes if config_class in each._model_mapping)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    assert size < 90e6, f"{family} has {size} parameters"
    torch.manual_seed(0)
    # transformers leaves a few weights uninitialised. In this mode they hold NaN, and not rubbish.
    torch.use_deterministic_algorithms(True)
    try:
        model = auto_class.from_config(config, dtype=torch.bfloat16)
    finally:
        torch.use_deterministic_algorithms(False)
    for name, weight in model.named_parameters():
        if re.search(r"(?<!shared_)experts\.(gate_)?up_proj$", name):
            # This reaches the clamps, which are at 7 or 10.
            weight.data.normal_(std=0.6)
        elif not weight.any() or weight.isnan().any():
            weight.data.normal_(std=0.1)
    return model


def logits(model, tokens):
    import torch

    # A diffusion model starts from random tokens.
    torch.manual_seed(0)
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return getattr(model, "thinker", model)(input_ids=tokens, **inputs).logits
