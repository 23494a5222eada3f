"""GGUF files with the quirks of published ones. Each part is served exactly, or gets a note."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from ml_dtypes import bfloat16, float8_e4m3fn

import bundled
import expert_files
import gguf_files
from cli import assert_same
from engram_files import ARCHITECTURE, Engram
from qwen_files import Qwen, head_tensors

STEM = "per_layer_token_embd"
TABLE, SCALE = f"{STEM}.weight", f"{STEM}.scale"
QWEN = Qwen.random(ngram_vocab_size_base=50)
[(LAYER, CONSTANTS)] = QWEN.constants.items()
TOKENS = bundled.prose(40, QWEN.config["vocab_size"])
FACTOR = np.array([0.00019931793212890625], np.float32)


def experts(layers=(0, 1), inner=Type.Q8_0, down=Type.Q8_0, width=32, down_width=32):
    rng = np.random.default_rng(1)

    def tensor(kind, rows, columns):
        values, size = GGML_QUANT_SIZES[kind]
        return rng.integers(0, 256, (4, rows, columns // values * size), np.uint8), kind

    sizes = {
        "gate": (inner, width, 256),
        "up": (inner, width, 256),
        "down": (down, 256, down_width),
    }
    return {
        expert_files.gguf_name(layer, name): tensor(*size)
        for layer in layers
        for name, size in sizes.items()
    }


def table(kind=Type.Q8_0):
    return gguf_files.random_rows(kind, CONSTANTS.rows, 160), kind


def save_qwen(path, tensors, **keys):
    return gguf_files.save(path, "qwen4exp", {**QWEN.gguf_keys(), **keys}, tensors)[0]


def check_rows(cli, path, values, **options):
    expected = values[QWEN.row_ids(LAYER, TOKENS)]
    assert_same(cli.gather(path, TOKENS, dtype="f32", **options)[0], expected.view(np.uint32))


def values_of(stored):
    return gguf_files.dequantise(*stored).view(np.float32)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.BF16, Type.IQ4_NL])
@pytest.mark.parametrize("per_head", [False, True])
def test_a_tables_scale_multiplies_its_rows(any_cli, tmp_path, kind, per_head):
    stored = table(kind)
    tensors = head_tensors(CONSTANTS, *stored) if per_head else {TABLE: stored}
    path = save_qwen(tmp_path / "model.gguf", {**tensors, SCALE: FACTOR})
    check_rows(any_cli, path, values_of(stored) * FACTOR)


@pytest.mark.parametrize(
    "beside",
    [
        {SCALE: np.ones(CONSTANTS.rows, np.float32)},
        {f"{STEM}.zero_point": FACTOR},
        {f"{STEM}_scale.weight": FACTOR},
    ],
    ids=["a scale for each row", "a zero point", "a scale of another name"],
)
def test_an_unknown_tensor_beside_the_table_stops_only_the_table(cli, tmp_path, beside):
    path = save_qwen(tmp_path / "model.gguf", {TABLE: table(), **beside, **experts()})
    assert next(iter(beside)) in cli.note(path, tables=0, layers=[0, 1])


def test_a_heads_own_scale_stops_only_the_table(cli, tmp_path):
    tensors = {**head_tensors(CONSTANTS, *table()), "ple_ngram_embd.3.scale": FACTOR, **experts()}
    assert "3.scale" in cli.note(
        save_qwen(tmp_path / "model.gguf", tensors), tables=0, layers=[0, 1]
    )


@pytest.mark.parametrize("is_last", [False, True])
def test_type_43_with_a_byte_for_each_value(any_cli, tmp_path, is_last):
    codes = np.random.default_rng(2).integers(0, 0x7F, (CONSTANTS.rows, 160), np.int8)
    tensors = {SCALE: FACTOR, TABLE: codes} if is_last else {TABLE: codes, SCALE: FACTOR}
    gguf_files.patch_record(path := save_qwen(tmp_path / "model.gguf", tensors), TABLE, 43)
    values = (codes.view(float8_e4m3fn).astype(np.float32) * FACTOR).astype(bfloat16)
    check_rows(any_cli, path, values.astype(np.float32))


def save_mxfp8(path, model, others):
    """A V4.1 whose one table tensor is the file's last, as type 43."""
    rows = np.vstack(list(model.tables.values()))
    blocks = np.concatenate([rows[:, 256:, None], rows[:, :256].reshape(-1, 8, 32)], axis=2)
    tensors = {**others, TABLE: blocks.reshape(-1, 264).view(np.int8)}
    gguf_files.save(path, ARCHITECTURE, model.quantised_keys("C"), tensors)
    gguf_files.patch_record(path, TABLE, 43, dims=[256, len(rows)])
    return path


def test_type_43_with_a_scale_before_each_block(any_cli, tmp_path):
    model = Engram.random()
    path = save_mxfp8(tmp_path / "model.gguf", model, experts())
    tokens = bundled.prose(40, len(model.token_map))
    assert_same(any_cli.gather(path, tokens)[0], model.expected(tokens))


def test_a_cut_mxfp8_table_does_not_pass_for_the_other_layout(cli, tmp_path):
    path = save_mxfp8(tmp_path / "model.gguf", Engram.random(), experts())
    path.write_bytes(path.read_bytes()[:-1000])
    cli.assert_refused(path, TABLE, "truncated")


def test_down_rows_that_are_padded_to_a_block(cli, tmp_path):
    tensors = experts(inner=Type.IQ2_XXS, down=Type.Q2_K, width=160, down_width=256)
    path = save_qwen(tmp_path / "model.gguf", {TABLE: table(), **tensors})
    expert_files.check_served(cli, path, expert_files.gguf_banks(path))
    cli.out.unlink()
    tensors = experts(inner=Type.IQ2_XXS, down=Type.Q2_K, width=160, down_width=512)
    cli.assert_refused(
        save_qwen(path, {TABLE: table(), **tensors}), "ffn_gate_exps", "expected 512"
    )


@pytest.mark.parametrize(
    ("change", "phrase"),
    [({"type_id": 139}, "unknown ggml type 139"), ({"type_id": 12, "dims": [48]}, "Q4_K blocks")],
    ids=["a fork's type", "a fork's short block"],
)
def test_experts_that_are_not_served_leave_the_table(cli, tmp_path, change, phrase):
    path = save_qwen(tmp_path / "model.gguf", {**experts(), TABLE: (stored := table())})
    gguf_files.patch_record(path, name := expert_files.gguf_name(1, "down"), **change)
    note = cli.note(path, tables=1, layers=[])
    assert name in note
    assert phrase in note
    check_rows(cli, path, values_of(stored))


def test_a_table_that_is_not_served_leaves_the_experts(cli, tmp_path):
    path = save_qwen(tmp_path / "model.gguf", {TABLE: table(), **experts()})
    banks = expert_files.gguf_banks(path)
    gguf_files.patch_record(path, TABLE, 101)
    assert f"{TABLE} has the unknown ggml type 101" in cli.note(path, tables=0, layers=[0, 1])
    expert_files.check_served(cli, path, banks)


def test_a_table_in_a_file_of_its_own(cli, tmp_path):
    stored = table()
    own = save_qwen(tmp_path / "table.gguf", {TABLE: stored}, vocab_size=None)
    check_rows(cli, own, values_of(stored))
    with_keys = save_qwen(tmp_path / "keys.gguf", experts())
    assert TABLE in cli.note(with_keys, tables=0, layers=[0, 1])
    [without_keys] = gguf_files.save(
        tmp_path / "bare.gguf", "qwen4exp", {"vocab_size": 1000}, experts()
    )
    for model in (with_keys, without_keys):
        check_rows(cli, model, values_of(stored), table=own)
        report = cli.report("inspect", model, "--table", own)
        assert (len(report["experts"]), report["notes"]) == (2, [])
        assert report["tables"][0]["vocab_size"] == 1000
    cli.out.unlink()

    other = save_qwen(tmp_path / "other.gguf", {TABLE: stored}, **{"ple.eos_token_id": 7})
    assert "ple.eos_token_id is 7" in cli.refusal("inspect", with_keys, "--table", other)
    assert "listed twice" in cli.refusal("inspect", own, "--table", own)
    [empty] = gguf_files.save(tmp_path / "empty.gguf", "qwen4exp", {}, {"x": FACTOR})
    assert "holds no table" in cli.refusal("inspect", without_keys, "--table", empty)


@pytest.mark.parametrize(
    ("draft", "layers"), [({}, [0, 1]), ({"blk.1.nextn.enorm.weight": FACTOR}, [0])]
)
def test_a_block_is_a_draft_only_if_it_has_a_drafts_tensors(cli, tmp_path, draft, layers):
    keys = {"block_count": 2, "nextn_predict_layers": 1}
    [path] = gguf_files.save(tmp_path / "model.gguf", "deepseek4", keys, {**experts(), **draft})
    assert [bank["layer"] for bank in cli.report("inspect", path)["experts"]] == layers


def test_what_belongs_with_the_experts_is_listed(cli, tmp_path):
    beside = dict.fromkeys(
        ["blk.0.ffn_up_exps.bias", "blk.1.ffn_down_exps.scale"], np.ones(4, np.float32)
    )
    [path] = gguf_files.save(tmp_path / "model.gguf", "gpt-oss", {}, {**experts(), **beside})
    assert cli.report("inspect", path)["companion_tensors"] == list(beside)
    assert "must load and apply 2 tensors" in cli.succeed("inspect", path)


def test_gemmas_table_is_served_by_row_id(cli, tmp_path):
    [path] = gguf_files.save(tmp_path / "model.gguf", "gemma3n", {}, {TABLE: table(Type.Q5_1)})
    [served] = cli.report("inspect", path)["tables"]
    assert (served["rows"], served["width"], served["vocab_size"]) == (CONSTANTS.rows, 160, 0)
    assert "no n-gram table" in cli.refusal(*cli.gather_arguments(path, TOKENS))


@pytest.mark.parametrize(("name", "rows"), [("ple.weight", 8), ("blk.3.memory.weight", 1 << 20)])
def test_any_other_table_gets_a_note(cli, tmp_path, name, rows):
    tensors = {**experts(), name: np.zeros((rows, 1), np.float16)}
    [path] = gguf_files.save(tmp_path / "model.gguf", "qwen4-exp-ple", {}, tensors)
    assert name in cli.note(path, tables=0, layers=[0, 1])
