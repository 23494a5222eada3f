"""Tiny random models of the architectures whose experts or tables differ in form.

Shapes are in NumPy's order, which is the reverse of ggml's.
"""

import itertools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

VOCABULARY, WIDTH, HEADS, HEAD, FFN = 211, 128, 2, 64, 96
LAYERS, EXPERTS, TOP_K = 4, 16, 4
BYTE_TOKENS = 3 + 256
STREAMS = 4  # of hyper-connections


class Model:
    def __init__(self, architecture, keys, expert_type=Type.Q8_0):
        self.architecture = architecture
        self.expert_type = expert_type
        self.random = np.random.default_rng(0)
        self.tensors = {}
        self.has_words = False
        self.keys = {
            "vocab_size": VOCABULARY,
            "context_length": 4096,
            "embedding_length": WIDTH,
            "block_count": LAYERS,
            "feed_forward_length": FFN,
            "attention.head_count": HEADS,
            "attention.head_count_kv": HEADS,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "expert_count": EXPERTS,
            "expert_used_count": TOP_K,
            "expert_feed_forward_length": FFN,
            **keys,
        }
        self.add({"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH)})

    def add(self, shapes, prefix=""):
        """A name is a weight's unless it has a suffix, or ends in a dot."""
        for name, shape in shapes.items():
            values = self.random.standard_normal(shape).astype(np.float32)
            is_factor = "norm" in name or name.endswith("scale")
            values = 1 + values / 8 if is_factor else values / np.float32(np.sqrt(values.shape[-1]))
            name = name.rstrip(".") if "." in name else f"{name}.weight"
            kind = Type.F32
            if name.endswith("exps.weight"):
                # Large enough to reach the clamps.
                kind, values = self.expert_type, values * 4
            elif name == "per_layer_token_embd.weight":
                kind = Type.Q8_0
            self.tensors[prefix + name] = gguf.quantize(values, kind), kind
        return self

    def add_layers(self, shapes, layers=range(LAYERS)):
        for layer in layers:
            self.add(shapes, f"blk.{layer}.")
        return self

    def with_words(self, **keys):
        """Gives it a tokenizer of bytes, which the programs need, and more keys."""
        self.has_words = True
        self.keys |= {"vocab_size": BYTE_TOKENS, **keys}
        self.add({"token_embd": (BYTE_TOKENS, WIDTH), "output": (BYTE_TOKENS, WIDTH)})
        # So it writes only printable characters.
        output = self.tensors["output.weight"][0]
        output[: 3 + 32] = output[3 + 127 :] = 0
        return self

    def save(self, path, **options):
        """It returns the first file."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        writer.add_tokenizer_model("llama" if self.has_words else "no_vocab")
        if self.has_words:
            writer.add_token_list(["<unk>", "<s>", "</s>", *map("<0x{:02X}>".format, range(256))])
            writer.add_token_types([2, 3, 3] + [6] * 256)
        for key, value in self.keys.items():
            add_key(writer, f"{self.architecture}.{key}", value)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        return finish(writer)


def add_key(writer, key, value):
    kinds = gguf.GGUFValueType
    scalars = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32}
    if isinstance(value, list):
        is_long = key.endswith(("multipliers", "offsets", "vocab_sizes"))
        writer.add_key_value(key, value, kinds.ARRAY, kinds.UINT64 if is_long else kinds.INT32)
    else:
        writer.add_key_value(key, value, scalars[type(value)])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


SQUARE = (WIDTH, WIDTH)
ATTENTION = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], SQUARE)
HEAD_NORMS = {"attn_q_norm": HEAD, "attn_k_norm": HEAD}
ROUTER = {"ffn_gate_inp": (EXPERTS, WIDTH)}
DOWN = {"ffn_down_exps": (EXPERTS, WIDTH, FFN)}
GATE_UP = dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (EXPERTS, FFN, WIDTH))
FUSED = {"ffn_gate_up_exps": (EXPERTS, 2 * FFN, WIDTH)}


def dense(ending=""):
    shapes = {"gate": (FFN, WIDTH), "up": (FFN, WIDTH), "down": (WIDTH, FFN)}
    return {f"ffn_{name}{ending}": shape for name, shape in shapes.items()}


def norms(*names):
    return dict.fromkeys(names, WIDTH)


def hash_keys(primes, tables):
    return {
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 2,
        "embedding_length_per_layer_input": WIDTH // 4,
        "ple.layer_multipliers": [1_000_003 * n + 7 for n in range(2, 6 * tables + 2, 2)],
        "ple.head_vocab_sizes": primes,
        "ple.head_offsets": [sum(primes[:head]) for head in range(len(primes))],
    }


def qwen3():
    """With a scale for each expert, as NVFP4 files have."""
    scales = {f"ffn_{name}_exps.scale": EXPERTS for name in ("gate", "up", "down")}
    layer = norms("attn_norm", "ffn_norm") | ATTENTION | HEAD_NORMS | ROUTER | GATE_UP | DOWN
    return Model("qwen3moe", {}).add(norms("output_norm")).add_layers(layer | scales)


def gpt_oss():
    """With biases, a clamped GLU, and MXFP4."""
    biases = {
        **{f"attn_{name}.bias": WIDTH for name in ("q", "k", "v", "output")},
        "ffn_gate_inp.bias": EXPERTS,
        "ffn_gate_exps.bias": (EXPERTS, FFN),
        "ffn_up_exps.bias": (EXPERTS, FFN),
        "ffn_down_exps.bias": (EXPERTS, WIDTH),
    }
    layer = norms("attn_norm", "post_attention_norm") | ATTENTION | {"attn_sinks": HEADS}
    model = Model("gpt-oss", {"attention.sliding_window": 16}, Type.MXFP4)
    return model.add(norms("output_norm")).add_layers(layer | ROUTER | GATE_UP | DOWN | biases)


def large(heads=32):
    """A gpt-oss with 408 MiB of experts. With 32 heads, a token's context takes 64 KiB."""
    experts, ffn, head = 256, 1024, 128
    keys = {
        "attention.sliding_window": 256,
        "attention.head_count": heads,
        "attention.head_count_kv": heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "expert_count": experts,
        "expert_feed_forward_length": ffn,
    }
    layer = norms("attn_norm", "post_attention_norm")
    layer |= dict.fromkeys(["attn_q", "attn_k", "attn_v"], (heads * head, WIDTH))
    layer |= {"attn_output": (WIDTH, heads * head), "attn_output.bias": WIDTH, "attn_sinks": heads}
    layer |= {"ffn_gate_inp": (experts, WIDTH), "ffn_gate_inp.bias": experts}
    shapes = {"gate": (ffn, WIDTH), "up": (ffn, WIDTH), "down": (WIDTH, ffn)}
    layer |= {f"ffn_{name}_exps.bias": (experts, rows) for name, (rows, _) in shapes.items()}
    model = Model("gpt-oss", keys).add(norms("output_norm")).add_layers(layer)
    for number, (name, (rows, columns)) in itertools.product(range(LAYERS), shapes.items()):
        # Quantising so many values would take long. A block of Q8_0 is a scale and 32 bytes.
        blocks = model.random.integers(0, 256, (experts, rows, columns // 32, 34), np.uint8)
        blocks[..., :2] = np.array([1 / 40 / columns**0.5], np.float16).view(np.uint8)
        data = blocks.reshape(experts, rows, -1)
        model.tensors[f"blk.{number}.ffn_{name}_exps.weight"] = data, Type.Q8_0
    return model.with_words(context_length=16384)


def mellum():
    """It rescales the input of `down` by its largest value."""
    layer = norms("attn_norm", "ffn_norm") | ATTENTION | HEAD_NORMS | ROUTER | GATE_UP | DOWN
    return Model("mellum", {}).add(norms("output_norm")).add_layers(layer)


def step35():
    """With clamps that are nodes of their own, and a bias in the router."""
    keys = {
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [0, 1, 0, 1],
        "swiglu_clamp_exp": 2.0,
        "expert_gating_func": 2,
    }
    layer = norms("attn_norm", "ffn_norm") | ATTENTION | HEAD_NORMS | ROUTER | GATE_UP | DOWN
    model = Model("step35", keys).add(norms("output_norm"))
    return model.add_layers(layer | {"exp_probs_b.bias": EXPERTS})


def mixed():
    """Its layers and planes differ in type."""
    kinds = itertools.cycle([Type.MXFP4, Type.Q8_0])
    model = Model("qwen3moe", {}).add(norms("output_norm"))
    model.add_layers(norms("attn_norm", "ffn_norm") | ATTENTION | HEAD_NORMS | ROUTER)
    for layer, (name, shape) in itertools.product(range(LAYERS), (GATE_UP | DOWN).items()):
        model.expert_type = next(kinds)
        model.add_layers({name: shape}, [layer])
    return model


def one_choice():
    """Each token takes a single expert, so there is nothing to add up."""
    model = qwen3()
    model.keys["expert_used_count"] = 1
    return model


def deepseek2():
    """With gate and up in one tensor, and a router with a bias and groups."""
    rank, rotated = 32, HEAD // 2
    keys = {
        "leading_dense_block_count": 0,
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": rank,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "rope.dimension_count": rotated,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "expert_gating_func": 2,
        "expert_group_count": 4,
        "expert_group_used_count": 2,
    }
    layer = norms("attn_norm", "ffn_norm") | ROUTER | FUSED | DOWN | dense("_shexp")
    layer |= {
        "exp_probs_b.bias": EXPERTS,
        "attn_q_a": (rank, WIDTH),
        "attn_q_a_norm": rank,
        "attn_q_b": (WIDTH, rank),
        "attn_kv_a_mqa": (rank + rotated, WIDTH),
        "attn_kv_a_norm": rank,
        "attn_kv_b": (HEADS * (2 * HEAD - rotated), rank),
        "attn_output": SQUARE,
    }
    return Model("deepseek2", keys).add(norms("output_norm")).add_layers(layer)


def gemma4(has_experts=True):
    """With per-layer embeddings, and gate and up in one tensor."""
    width = 32
    keys = {
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [1, 0, 1, 0],
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
        "embedding_length_per_layer_input": width,
    }
    model = Model("gemma4", keys).add(
        {
            "output_norm": WIDTH,
            "rope_freqs": HEAD // 2,
            "per_layer_token_embd": (VOCABULARY, LAYERS * width),
            "per_layer_model_proj": (LAYERS * width, WIDTH),
            "per_layer_proj_norm": width,
        }
    )
    layer = norms("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    layer |= ATTENTION | HEAD_NORMS | dense() | {"inp_gate": (width, WIDTH), "proj": (WIDTH, width)}
    if has_experts:
        layer |= norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale")
        layer |= ROUTER | FUSED | DOWN | {"ffn_down_exps.scale": EXPERTS}
    return model.add_layers(layer)


def qwen4exp():
    """Qwen3.8-Flash-Next, with its n-gram table."""
    primes, rank, state, streams = [1009, 1013, 1019, 1021], 8, 32, STREAMS * WIDTH
    keys = hash_keys(primes, tables=1) | {
        "ple.layers": [0],
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 0,
        "expert_shared_feed_forward_length": FFN,
        "full_attention_interval": 2,
        "rope.dimension_sections": [8, 8, 8, 8],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": HEADS * state,
        "ssm.state_size": state,
        "ssm.time_step_rank": HEADS,
        "ssm.group_count": HEADS,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": HEADS,
        "attention.indexer.key_length": HEAD,
        "attention.indexer.top_k": 64,
        "attention.compress_ratios": [0, 4, 0, 4],
    }

    def mixer(name):
        shapes = {"norm": streams, "down": (rank, streams), "up": (streams, rank)}
        return {f"{name}_{part}": shape for part, shape in shapes.items()}

    model = Model("qwen4exp", keys)
    model.add(mixer("output_hc") | {"per_layer_token_embd": (sum(primes), WIDTH // 4)})
    layer = mixer("hc_attn") | mixer("hc_ffn") | ROUTER | GATE_UP | DOWN | dense("_shexp")
    layer |= dict.fromkeys(["hc_attn_inject", "hc_ffn_inject"], (STREAMS, streams))
    model.add_layers(layer | {"ffn_gate_inp_shexp": WIDTH})
    linear = {
        "attn_qkv": (3 * HEADS * state, WIDTH),
        "attn_gate": (HEADS * state, WIDTH),
        "ssm_conv1d": (3 * HEADS * state, 4),
        "ssm_dt.bias": HEADS,
        "ssm_a.": HEADS,
        "ssm_beta": (HEADS, WIDTH),
        "ssm_alpha": (HEADS, WIDTH),
        "ssm_norm": state,
        "ssm_out": (WIDTH, HEADS * state),
    }
    indexer = {
        "indexer.q_proj.weight": (HEADS * HEAD, WIDTH),
        "indexer.k_proj.weight": (HEAD, WIDTH),
        "indexer.q_norm.weight": HEAD,
        "indexer.k_norm.weight": HEAD,
    }
    table = dict.fromkeys(["ple_norm_key", "ple_norm_query", "ple_norm_conv"], streams)
    table |= {"ple_key": (streams, WIDTH), "ple_value": SQUARE, "ple_conv1d": (streams, 4)}
    model.add_layers(ATTENTION | {"attn_q": (2 * WIDTH, WIDTH)} | HEAD_NORMS | indexer, [1, 3])
    return model.add_layers(linear, [0, 2]).add_layers(table, [0])


def deepseek41():
    """DeepSeek V4.1, with two Engram tables in one tensor."""
    primes, rank, streams = [503, 509, 521, 523, 541, 547, 557, 563], 32, STREAMS * WIDTH
    keys = hash_keys(primes, tables=2) | {
        "ple.layers": [1, 3],
        "engram.pad_token_id": 2,
        "engram.token_map": [token // 2 for token in range(VOCABULARY)],
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.q_lora_rank": rank,
        "attention.sliding_window": 16,
        "attention.output_group_count": HEADS,
        "attention.output_lora_rank": rank,
        "attention.compress_ratios": [0, 0, 2, 1],
        "attention.compress_rope_freq_base": 40000.0,
        "attention.kv_source_layers": [2, 3],
        "attention.indexer.source_layers": [2, 3],
        "attention.indexer.head_count": HEADS,
        "attention.indexer.key_length": HEAD,
        "attention.indexer.top_k": 64,
        "rope.dimension_count": HEAD // 2,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "expert_gating_func": 4,
        "swiglu_clamp_exp": 2.0,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 3,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": 0,
    }
    model = Model("deepseek41", keys)
    model.add({"output_norm": WIDTH, "per_layer_token_embd": (sum(primes), WIDTH // 4)})
    layer = norms("attn_norm", "ffn_norm") | ROUTER | GATE_UP | DOWN | dense("_shexp")
    layer |= {
        "exp_probs_b.bias": EXPERTS,
        "attn_sinks": HEADS,
        "attn_q_a": (rank, WIDTH),
        "attn_q_a_norm": rank,
        "attn_q_b": (WIDTH, rank),
        "attn_kv": (HEAD, WIDTH),
        "attn_kv_a_norm": HEAD,
        "attn_output_a": (HEADS * rank, HEAD),
        "attn_output_b": (WIDTH, HEADS * rank),
    }
    mixes = (2 + STREAMS) * STREAMS
    for part in ("attn", "ffn"):
        layer |= {
            f"hc_{part}_fn": (mixes, streams),
            f"hc_{part}_base": mixes,
            f"hc_{part}_scale": 3,
        }
    source = {
        "attn_compressor_kv": (HEAD, WIDTH),
        "attn_compressor_norm": HEAD,
        "indexer.attn_k.weight": (HEAD, HEAD),
        "indexer.k_norm.weight": HEAD,
        "indexer.attn_q_b.weight": (HEADS * HEAD, rank),
        "indexer.proj.weight": (HEADS, WIDTH),
    }
    engram = {"engram_kv": ((STREAMS + 1) * WIDTH, WIDTH), "engram_gate": (STREAMS, WIDTH)}
    model.add_layers(layer).add_layers(source, [2, 3]).add_layers(engram, [1, 3])
    return model.add_layers({"attn_compressor_gate": (HEAD, WIDTH)}, [2])


def save_lora(path, model, projections):
    """A LoRA of rank 4 on those of each layer's experts."""
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4.0)
    for layer in range(LAYERS):
        for projection in projections:
            _, rows, columns = (GATE_UP | DOWN)[f"ffn_{projection}_exps"]
            for part, shape in {"a": (4, columns), "b": (rows, 4)}.items():
                values = model.random.standard_normal((EXPERTS, *shape)).astype(np.float32) / 8
                writer.add_tensor(f"blk.{layer}.ffn_{projection}_exps.weight.lora_{part}", values)
    return finish(writer)
