"""Each refusal of a GGUF names the file and the tensor or key, with expected and actual."""

import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import gguf_files
from engram_files import ARCHITECTURE, Engram, small_tokenizer, tensor_name
from qwen_files import JOINED, Qwen, changed, head_tensors

QWEN = Qwen.random(ngram_vocab_size_base=50)
ROWS = QWEN.constants[1].rows
STORED = gguf_files.random_rows(Type.Q8_0, ROWS, 160)
TABLE = {JOINED: (STORED, Type.Q8_0)}
HEADS = head_tensors(QWEN.constants[1], STORED, Type.Q8_0)
HEAD = "ple_ngram_embd.2.weight"
ENGRAM = Engram.from_tokenizer(small_tokenizer(), engram_n_heads=1)[0].quantise(Type.Q8_0)


def halves(*shape):
    return np.ones(shape, np.float16)


def save_qwen(folder, tensors=TABLE, keys=(), **writer_options):
    keys = {**QWEN.gguf_keys(), **dict(keys)}
    return gguf_files.save(folder / "model.gguf", "qwen4exp", keys, tensors, **writer_options)


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("ple.layers", None, "is missing"),
        ("ple.layers", [1, 2], "has 2 entries, expected 1"),
        ("ple.layers", 1, "is 1, expected an array of integers"),
        ("ple.layers", [-1], "holds -1, expected a u32"),
        ("ple.eos_token_id", None, "is missing"),
        ("ple.ngram_size", 1, "is 1, expected 2 to 16"),
        ("ple.ngram_size", "three", 'is "three", expected an integer'),
        ("ple.layer_multipliers", [1, 3], "has 2 entries, expected 3"),
        ("ple.head_vocab_sizes", [0] * 16, "holds 0, expected 1 to"),
        ("ple.head_offsets", [2**64 - 1] * 16, f"holds {2**64 - 1}, expected 0 to"),
    ],
)
def test_qwen_keys(cli, tmp_path, key, value, phrase):
    [path] = save_qwen(tmp_path, keys={key: value})
    cli.assert_refused(path, f"model.gguf: key qwen4exp.{key} {phrase}")


@pytest.mark.parametrize(
    ("tensors", "keys", "phrase"),
    [
        ({}, {}, f"tensor {JOINED} is missing"),
        (
            {**TABLE, "output_norm.weight": halves(4)},
            {"vocab_size": None},
            "expected key qwen4exp.vocab_size, key tokenizer.ggml.tokens",
        ),
        ({JOINED: halves(ROWS - 1, 160)}, {}, f"F16 [160, {ROWS - 1}], expected [160, {ROWS}] or"),
        ({JOINED: halves(ROWS, 128)}, {}, f"{JOINED} is F16 [128, {ROWS}], expected [160, "),
        ({JOINED: halves(1, 2**20 + 1)}, {}, f"expected rows of at most {2**20} values"),
        ({JOINED: halves(2, ROWS, 160)}, {}, f"[160, {ROWS}, 2], expected"),
        ({JOINED: np.ones((ROWS, 160), np.int32)}, {}, "I32 [160, 1392], expected a type whose"),
        ({**TABLE, **HEADS}, {}, f"both {JOINED} and ple_ngram_embd.0.weight"),
        (changed(HEADS, {HEAD: None}), {}, f"tensor {HEAD} is missing"),
        ({**HEADS, HEAD: halves(60, 160)}, {}, f"{HEAD} is F16 [160, 60], expected [160, 61]"),
        ({**HEADS, HEAD: halves(61, 160)}, {}, f"{HEAD} is F16 [160, 61], expected Q8_0"),
        ({**HEADS, "ple_ngram_embd.16.weight": halves(1, 160)}, {}, "16.weight belongs to no head"),
        (HEADS, {"ple.head_offsets": [0] * 16}, "head_offsets holds 0 at index 1, expected 53"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_qwen_tensors(cli, tmp_path, tensors, keys, phrase):
    cli.assert_refused(save_qwen(tmp_path, tensors, keys)[0], "model.gguf: ", phrase)


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        (JOINED, {"type_id": 43}, f"tensor {JOINED} has the unknown ggml type 43"),
        (JOINED, {"dims": [161]}, "expected positive ones with rows of whole Q8_0 blocks of 32"),
        (JOINED, {"dims": [160, 2**63]}, f"{JOINED} has dimensions [160, {2**63}]"),
        (JOINED, {"dims": [160, 0]}, f"{JOINED} has dimensions [160, 0], expected positive"),
        (JOINED, {"offset": 33}, f"{JOINED} has offset 33, expected a multiple of 32"),
        (JOINED, {"offset": 2**64 - 32}, "but the file has"),
        (JOINED, {"offset": 32}, f"overlaps tensor {JOINED}, which starts at"),
        ("after", {"offset": 1024}, "overlaps tensor after, which starts at"),
    ],
)
def test_tensor_records(cli, tmp_path, name, change, phrase):
    [path] = save_qwen(tmp_path, {"before": halves(8, 8), **TABLE, "after": halves(8, 8)})
    gguf_files.patch_record(path, name, **change)
    cli.assert_refused(path, "model.gguf: ", phrase)


@pytest.mark.parametrize(
    ("dialect", "key", "damage", "phrase"),
    [
        ("B", "engram.offsets", lambda at: [*at[:3], 109, *at[4:]], "109 at index 3, expected 0"),
        ("C", "ple.head_offsets", lambda at: [*at[:3], 0, *at[4:]], "0 at index 3, expected 109"),
        ("B", "engram.primes", lambda _: None, "is missing"),
        ("B", "engram.primes", lambda primes: primes[1:], "has 5 entries, expected 6"),
        ("C", "ple.head_vocab_sizes", lambda primes: [1, *primes[1:]], "holds 1, expected 2 to"),
        ("B", "engram.multipliers", lambda each: [2**63 - 1, *each[1:]], "an odd number up to"),
        ("B", "engram.layer_ids", lambda _: [1, 1], "is [1, 1], expected distinct layers"),
        ("C", "ple.layers", lambda _: [14, 1], "is [14, 1], expected ascending layers"),
        ("B", "engram.token_map", lambda ids: [-1, *ids[1:]], "holds -1, expected a u32"),
        ("B", "engram.pad_id", lambda _: 290, "is 290, expected 0 to"),
        ("C", "engram.pad_token_id", lambda _: 999, "is 999, expected 0 to 292"),
        ("C", "engram.compressed_vocab_size", lambda _: 0, "is 0, expected 1 to"),
        ("B", "engram.encoding", lambda _: 5, "is 5, expected a string"),
    ],
)
def test_engram_keys(cli, tmp_path, dialect, key, damage, phrase):
    keys = ENGRAM.quantised_keys(dialect)
    tensors = ENGRAM.quantised_tensors(dialect, Type.Q8_0)
    keys[key] = damage(keys.get(key))
    [path] = gguf_files.save(tmp_path / "model.gguf", ARCHITECTURE, keys, tensors)
    cli.assert_refused(path, f"model.gguf: key {ARCHITECTURE}.{key} ", phrase)


@pytest.mark.parametrize(
    ("dialect", "name", "rows", "phrase"),
    [
        ("B", tensor_name(14), 142, "is F16 [256, 142], expected [256, 143]"),
        ("C", JOINED, 251, "is F16 [256, 251], expected [256, 252]"),
        (
            "B",
            tensor_name(3),
            9,
            "is a table on layer 3, but deepseek41.engram.layer_ids is [1, 14]",
        ),
    ],
)
def test_engram_tensors(cli, tmp_path, dialect, name, rows, phrase):
    tensors = {**ENGRAM.quantised_tensors(dialect, Type.Q8_0), name: halves(rows, 256)}
    keys = ENGRAM.quantised_keys(dialect)
    [path] = gguf_files.save(tmp_path / "model.gguf", ARCHITECTURE, keys, tensors)
    cli.assert_refused(path, f"model.gguf: tensor {name} {phrase}")


def string(text):
    return struct.pack("<Q", len(text)) + text


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


KEY = start(keys=1) + string(b"k")
BYTE_KEY = string(b"k") + struct.pack("<IB", 0, 1)
RECORD = string(b"t") + struct.pack("<IQIQ", 1, 1, 0, 0)
HEADERS = {
    "it does not start with GGUF": b"GGML....",
    "GGUF version is 1, expected 2 or 3": start(version=1),
    f"claims {2**40} tensors, expected at most {2**18}": start(tensors=2**40),
    f"claims {2**40} keys, expected at most {2**18}": start(keys=2**40),
    "a key claims 65536 bytes, expected at most 65535": start(keys=1) + struct.pack("<Q", 2**16),
    f"key k claims {2**30} bytes, expected at most {2**26}": KEY + struct.pack("<IQ", 8, 2**30),
    f"but the file has 49 bytes and the limit is {2**28}": KEY + struct.pack("<IIQ", 9, 4, 2**62),
    "key k nests more than 4 arrays": KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9,
    "key k has type 13, expected 0 to 12": KEY + struct.pack("<I", 13),
    "key k is listed twice": start(keys=2) + 2 * BYTE_KEY,
    "tensor t is listed twice": start(tensors=2) + 2 * RECORD,
    "t has 5 dimensions, expected at most 4": start(tensors=1) + string(b"t") + b"\5\0\0\0",
    "key general.architecture is missing": start(),
    "key general.alignment is 48, expected a power of two": (
        start(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 48)
    ),
}


@pytest.mark.parametrize("phrase", HEADERS)
def test_header(cli, tmp_path, phrase):
    (tmp_path / "model.gguf").write_bytes(HEADERS[phrase])
    cli.assert_refused(tmp_path / "model.gguf", "model.gguf: ", phrase)


@pytest.mark.parametrize(
    ("file", "key", "phrase"),
    [
        (0, "split.no", "is 9, expected 0"),
        (1, "split.no", "is 9, expected 1"),
        (1, "split.count", "is 9, expected 2"),
        (0, "split.tensors.count", "is 9, expected the 16 that the 2 files hold"),
    ],
)
def test_split_keys(cli, tmp_path, file, key, phrase):
    paths = save_qwen(tmp_path, HEADS, split_max_tensors=8)
    content = bytearray(paths[file].read_bytes())
    content[content.index(key.encode()) + len(key) + 4] = 9
    paths[file].write_bytes(content)
    cli.assert_refused(paths[0], f"{paths[file].name}: key {key} {phrase}")


def test_split_files(cli, tmp_path):
    first, second = save_qwen(tmp_path, HEADS, split_max_tensors=8)
    assert cli.report("inspect", second)["tables"] == cli.report("inspect", first)["tables"]
    (renamed := tmp_path / "renamed.gguf").write_bytes(second.read_bytes())
    cli.assert_refused(renamed, "one of 2 splits; expected the first, *-00001-of-00002.gguf")
    second.write_bytes(second.read_bytes().replace(b"embd.9.", b"embd.2."))
    cli.assert_refused(first, f"{second.name}: tensor {HEAD} is listed twice", first.name)
    second.unlink()
    second.symlink_to("gone")
    cli.assert_refused(first, f"{second.name}: it is a dangling link to gone")
