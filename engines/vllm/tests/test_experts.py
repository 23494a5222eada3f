"""vLLM's MoE layers with served experts, against plain torch."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors import safe_open
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models import granitemoe
from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM

import architectures
import host
import tiny_models
import understage
from checkpoints import assert_bytes

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BLOCK = 32


class Plain:
    """One layer's experts, read by the safetensors package and computed in f32."""

    def __init__(self, folder, stem):
        self._file = safe_open(Path(folder, "model.safetensors"), "pt")
        self._stem = stem
        self.activate = silu

    def _matrix(self, name):
        values = self._file.get_tensor(name)
        if values.dtype != torch.float8_e4m3fn:
            return values.float()
        scales = self._file.get_tensor(name + "_scale_inv").float()
        return values.float() * torch.kron(scales, torch.ones(BLOCK, BLOCK))

    def _matrices(self, expert):
        if self._stem.endswith("block_sparse_moe"):
            first, down = (
                self._file.get_slice(f"{self._stem}.{name}_linear.weight")[expert].float()
                for name in ("input", "output")
            )
            return *first.chunk(2), down
        names = ("gate_proj", "up_proj", "down_proj")
        return [self._matrix(f"{self._stem}.experts.{expert}.{name}.weight") for name in names]

    def __call__(self, states, weights, ids):
        result = torch.zeros(states.shape)
        for expert in ids[ids >= 0].unique().tolist():
            gate, up, down = self._matrices(expert)
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            inputs = states[tokens].float()
            outputs = linear(self.activate(linear(inputs, gate)) * linear(inputs, up), down)
            result.index_add_(0, tokens, outputs * weights[tokens, places, None])
        return result


def assert_near(actual, expected, tolerance=0.02):
    """For each token. BF16 rounds by 0.4% at each step, and a wrong expert is off by tens."""
    errors = (actual.float() - expected).norm(dim=-1)
    assert (errors <= tolerance * expected.norm(dim=-1)).all()
    assert expected.any()


def random_step(layer, tokens, seed):
    generator = torch.Generator().manual_seed(seed)
    states = torch.randn(tokens, layer.hidden_size, generator=generator).to(layer.params_dtype)
    scores = torch.rand(tokens, layer.global_num_experts, generator=generator)
    weights, ids = scores.topk(layer.top_k)
    return states, weights, ids.int()


def layers_of(loaded):
    return [runner.routed_experts for runner in host.modules_of(loaded, MoERunner)]


def check_granite(loaded, folder, layers):
    """The whole block, with vLLM's router, its runner and any sum over the ranks."""
    for step, tokens in enumerate([1, 1, 3, 24, 1, 1]):
        for number in layers:
            block = loaded.model.model.layers[number].block_sparse_moe
            layer = block.experts.routed_experts
            states, _, _ = random_step(layer, tokens, step)
            logits, ids = linear(states, block.gate.weight).float().topk(layer.top_k)
            plain = Plain(folder, f"model.layers.{number}.block_sparse_moe")
            with host.stepping(loaded):
                assert_near(block(states.clone()), plain(states, logits.softmax(-1), ids))


def test_granite_through_evictions():
    loaded = host.load(host.configure(GRANITE, slots=10))
    folder = Path(huggingface_hub.hf_hub_download(GRANITE, "config.json")).parent
    check_granite(loaded, folder, layers=(0, 1, 23))
    stats = loaded.experts.stats()
    assert stats.expert_evictions > 50
    assert stats.expert_misses < stats.expert_requests
    assert sum(each.nbytes for each in loaded.model.parameters()) < 300 << 20


@pytest.fixture(scope="module")
def qwen3_folders(tmp_path_factory):
    """Experts with tensors of their own, and a dense layer between them."""

    def to_fp8(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            blocks = tensors[name].float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            # Scales that differ widely, so that a wrong one shows.
            scales = 2.0 ** -torch.randint(5, 9, (len(blocks), 1, blocks.shape[2], 1))
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
            tensors[name + "_scale_inv"] = scales[:, 0, :, 0].clone()

    def to_f16(tensors):
        tensors.update({name: tensor.half() for name, tensor in tensors.items()})

    root = tmp_path_factory.mktemp("qwen3")
    bf16 = tiny_models.save("qwen3_moe", root / "bf16")
    f16 = tiny_models.rewrite(bf16, root / "f16", to_f16, dtype="float16")
    config = json.loads((bf16 / "config.json").read_text())
    # vLLM's dense FP8 layers need its compiled kernels.
    dense = [
        f"model.layers.{layer}.{name}"
        for layer in range(config["num_hidden_layers"])
        for name in (
            *(f"self_attn.{each}_proj" for each in "qkvo"),
            *(f"mlp.{each}" for each in ("gate", "gate_proj", "up_proj", "down_proj")),
        )
    ]
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": dense}
    scheme["weight_block_size"] = [BLOCK, BLOCK]
    return {
        "bf16": bf16,
        "f16": f16,
        "fp8": tiny_models.rewrite(bf16, root / "fp8", to_fp8, quantization_config=scheme),
        "fp8 in f16": tiny_models.rewrite(f16, root / "fp8f16", to_fp8, quantization_config=scheme),
    }


def check_qwen3(loaded, folder, steps, tolerance=0.02):
    for seed, tokens in enumerate(steps):
        for layer, number in zip(layers_of(loaded), (0, 2)):
            states, weights, ids = random_step(layer, tokens, seed)
            # vLLM pads a batch with -1.
            ids[1::3] = -1
            ids[2::3, 0] = -1
            expected = Plain(folder, f"model.layers.{number}.mlp")(states, weights, ids)
            assert_near(layer.forward_modular(states, weights, ids), expected, tolerance)
    assert loaded.experts.stats().expert_evictions > 0


@pytest.mark.parametrize("form", ["bf16", "fp8", "fp8 in f16"])
def test_separate_gate_and_up_with_padding(qwen3_folders, form):
    loaded = host.load(host.configure(qwen3_folders[form], slots=4))
    check_qwen3(loaded, qwen3_folders[form], steps=[1, 40, 2, 1])


@pytest.mark.parametrize(("form", "tolerance"), [("f16", 0.005), ("fp8 in f16", 0.1)])
def test_the_gpus_kernels_in_tritons_interpreter(qwen3_folders, form, tolerance):
    """The interpreter cannot multiply BF16. With FP8, the kernels quantise the activations too."""
    from understage.vllm._kernels import in_triton

    import compiled_kernels

    loaded = host.load(host.configure(qwen3_folders[form], slots=4))
    for layer in layers_of(loaded):
        layer.waves._kernel = in_triton
    with compiled_kernels.stand_ins():
        check_qwen3(loaded, qwen3_folders[form], [1, 6], tolerance)


def test_experts_in_a_file_that_is_too_large_to_map(qwen3_folders, monkeypatch):
    monkeypatch.setattr("understage._adapters.large_files._LARGE_BYTES", 1)
    monkeypatch.delattr("vllm.model_executor.model_loader.weight_utils.safe_open")
    loaded = host.load(host.configure(qwen3_folders["fp8"], slots=4))
    check_qwen3(loaded, qwen3_folders["fp8"], steps=[9])


def test_a_step_of_only_padding_reads_nothing(granite_folder):
    loaded = host.load(host.configure(granite_folder, slots=4))
    layer = layers_of(loaded)[-1]
    for tokens in (0, 5):
        states, weights, ids = random_step(layer, tokens, 0)
        assert_bytes(
            layer.forward_modular(states, weights, ids.fill_(-1)), torch.zeros_like(states)
        )
    assert loaded.experts.stats().bytes_read == 0


def test_the_result_does_not_depend_on_the_slots(granite_folder, monkeypatch):
    def run(slots):
        layer = layers_of(host.load(host.configure(granite_folder, slots=slots)))[0]
        return torch.cat([layer.forward_modular(*random_step(layer, 9, seed)) for seed in range(3)])

    with_all = run(12)
    assert_bytes(run(3), with_all)
    monkeypatch.setattr("understage.vllm._waves._MAX_PAIRS", 2)
    assert_near(run(12), with_all.float())


def test_the_next_layers_experts_are_guessed(granite_folder, monkeypatch):
    loaded = host.load(host.configure(granite_folder, slots=4))
    first, second, last = (layer.waves for layer in layers_of(loaded))
    blocks = [layer.block_sparse_moe for layer in loaded.model.model.layers]
    assert first.next_router == (second, blocks[1].gate)
    assert second.next_router == (last, blocks[2].gate)

    guesses = []
    monkeypatch.setattr(second, "_look_ahead", guesses.append)
    states, weights, routed = random_step(layers_of(loaded)[0], 1, 0)
    layers_of(loaded)[0].forward_modular(states, weights, routed)
    expected = (states @ blocks[1].gate.weight.T).topk(routed.shape[1]).indices
    assert [each.tolist() for each in guesses] == expected.tolist()


def test_a_capture_reads_nothing_and_each_replay_reads_its_own_ids(granite_folder):
    loaded = host.load(host.configure(granite_folder, slots=4))
    layer = layers_of(loaded)[0]
    buffers = random_step(layer, 5, 0)
    buffers[2].fill_(1 << 30)
    with host.capturing() as capture:
        out = layer.forward_modular(*buffers)
    for seed in (1, 2):
        step = random_step(layer, 5, seed)
        for buffer, values in zip(buffers, step):
            buffer.copy_(values)
        capture.replay()
        assert_bytes(out, layer.forward_modular(*step))


def test_shared_experts_are_added(qwen_folders):
    loaded = host.load(host.configure(qwen_folders["bf16"]))
    block = loaded.model.language_model.model.layers[1].mlp
    states, _, _ = random_step(block.experts.routed_experts, 7, 0)
    logits, ids = linear(states, block.gate.weight).float().topk(3)
    plain = Plain(qwen_folders["bf16"], "model.language_model.layers.1.mlp")
    with host.stepping(loaded):
        expected = plain(states, logits.softmax(-1), ids) + block.shared_expert(states)
        assert_near(block(states), expected)


@pytest.mark.parametrize(("name", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_gelu(granite_folder, monkeypatch, name, approximate):
    monkeypatch.setattr(granitemoe, "FusedMoEFactory", partial(FusedMoEFactory, activation=name))
    layer = layers_of(host.load(host.configure(granite_folder, slots=4)))[0]
    plain = Plain(granite_folder, "model.layers.0.block_sparse_moe")
    plain.activate = partial(torch.nn.functional.gelu, approximate=approximate)
    step = random_step(layer, 5, 0)
    assert_near(layer.forward_modular(*step), plain(*step))


def test_experts_without_a_gate(tmp_path):
    stock = architectures.build("nemotron_h").bfloat16()
    stock.save_pretrained(tmp_path)
    config = host.configure(tmp_path, slots=4)
    # vLLM has kernels for these only on a GPU, and asks its platform.
    with mock.patch("vllm.model_executor.layers.fused_moe.config.current_platform"):
        layer = layers_of(host.load(config))[0]
    experts = next(module for module in stock.modules() if hasattr(module, "_apply_gate")).float()
    states, weights, ids = random_step(layer, 5, 0)
    expected = experts(states.float(), ids.long(), weights)
    assert_near(layer.forward_modular(states, weights, ids), expected)


def swap_halves(tensor):
    return torch.cat(tensor.chunk(2, dim=1)[::-1], dim=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_halves, "changed copy"),
        (lambda tensor: tensor.mul_(2), "changes tensor model.layers.0.*input_linear"),
        (lambda tensor: tensor.transpose(1, 2), "changes tensor model.layers.0.*input_linear"),
        (lambda tensor: tensor[1:], "changes tensor model.layers.0.*input_linear"),
        (lambda tensor: tensor[:0], "has claimed tensor model.layers.0.*input_linear"),
    ],
    ids=["reordered", "rescaled", "transposed", "renumbered", "dropped"],
)
def test_a_model_that_changes_its_experts(granite_folder, monkeypatch, change, message):
    stock = GraniteMoeForCausalLM.load_weights

    def load_weights(model, weights):
        return stock(model, ((n, change(w) if "input_linear" in n else w) for n, w in weights))

    monkeypatch.setattr(GraniteMoeForCausalLM, "load_weights", load_weights)
    with pytest.raises(understage.UnsupportedError, match=message):
        host.load(host.configure(granite_folder))


def test_forms_that_are_refused(qwen3_folders, tmp_path):
    def check(folder, message, flags=""):
        with pytest.raises(understage.UnsupportedError, match=message + '.*"experts": false'):
            host.load(host.configure(folder, flags))

    def per_expert(ending, make):
        def edit(tensors):
            for name in [name for name in tensors if ".experts." in name and "scale" not in name]:
                tensors[name.removesuffix("weight") + ending] = make(tensors[name])

        return tiny_models.rewrite(qwen3_folders["fp8"], tmp_path / ending, edit)

    check(qwen3_folders["bf16"], r"gate_proj.weight is BF16 \[32, 64\], .* F16", "--dtype float16")
    check(per_expert("input_scale", lambda _: torch.ones(())), "gate_proj.input_scale")
    check(per_expert("bias", lambda weight: torch.ones(len(weight))), "bias .* would be ignored")
    check(per_expert("weight_scale_inv", lambda _: torch.ones(())), r"block of \[32, 32\]")
    config = host.configure(qwen3_folders["bf16"])
    config.model_config.hf_config.mlp_only_layers = [0, 1]
    with pytest.raises(understage.UnsupportedError, match=r"has 1 layers .* the checkpoint's 2"):
        host.load(config)
