"""Crossing a limit is refused, and staying inside it is cheap.

Each command runs under a memory cap, and under a CPU cap that follows this machine's speed. Where
an input announces that it is too large, the refusal must also come before the input is read.
"""

import contextlib
import gc
import gzip
import json
import math
import os
import resource
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import machine
from cli import wait_until
from engram_files import Official
from qwen_files import INDEX, Qwen, save_folder

MIB = 1 << 20
FILE = "model.safetensors"
# Only a checkpoint that has been read to its end gets this message.
READ_IN_FULL = "has no n-gram table"
QWEN = Qwen.random(ngram_vocab_size_base=50)
HEADER = b'{"layers":1,"experts":1,"top_k":1}\n'
# The costliest case takes about six times as long as the reference work. A parser that compared
# each of 2^18 names with all the others would take about two hundred times as long.
CPU_CAP_IN_REFERENCES = 40


@pytest.fixture(scope="module")
def cpu_cap_seconds():
    """Times a linear piece of work that does not involve the program: parsing a large header."""
    text = members(2**18, b'{"dtype":"U8","shape":[],"data_offsets":[0,1]}')
    # The collector's share would depend on what the earlier tests have left alive.
    gc.disable()
    started = time.process_time()
    json.loads(text)
    seconds = time.process_time() - started
    gc.enable()
    return math.ceil(CPU_CAP_IN_REFERENCES * seconds)


@pytest.fixture
def capped(cli, cpu_cap_seconds):
    cli.limits = {resource.RLIMIT_DATA: 768 * MIB, resource.RLIMIT_CPU: cpu_cap_seconds}
    return cli


@contextlib.contextmanager
def reading_at_most(limit):
    """The commands that run inside may read `limit` bytes in all."""
    before = machine.bytes_read()
    if before is None:
        pytest.skip("this kernel does not count the bytes that a process reads")
    yield
    assert machine.bytes_read() - before <= limit


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf(*parts, tensors=0, keys=0):
    """A part that is a number is a hole of that many bytes."""
    start = b"GGUF" + struct.pack("<IQQ", 3, tensors, keys + 1)
    return [start, string(b"general.architecture"), struct.pack("<I", 8), string(b"x"), *parts]


def write(path, parts):
    with path.open("wb") as file:
        for part in parts:
            file.seek(part, os.SEEK_CUR) if isinstance(part, int) else file.write(part)
        file.truncate()
    return path


def array(kind, count, key=b"k"):
    return string(key) + struct.pack("<IIQ", 9, kind, count)


def number(key, value):
    return string(key) + struct.pack("<II", 4, value)


def record(name, offset=0, dims=(1,)):
    return string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, 0, offset)


def long_names(count):
    for index in range(count):
        yield from (struct.pack("<Q4s", 65535, b"%d" % index), 65531, struct.pack("<IB", 0, 0))


def long_strings(sizes):
    """Each is followed by a short array, which must not keep the string's memory."""
    for index, size in enumerate(sizes):
        yield from (string(b"s%d" % index), struct.pack("<IQ", 8, size), size)
        yield from (array(0, 1, b"a%d" % index), 1)


def gguf_banks(count):
    names = [b"blk.%d.ffn_%s_exps.weight" % (n, p) for n in range(count) for p in (b"up", b"down")]
    records = [record(name, 32 * index, (1, 1, 1)) for index, name in enumerate(names)]
    return gguf(*records, 32 * len(names) + 32, tensors=len(names))


def shuffled(count):
    return np.random.default_rng(0).permutation(count).tolist()


GGUFS = {
    "header": (lambda: gguf(array(0, 256 * MIB), 256 * MIB, keys=1), f"the limit is {256 * MIB}"),
    "header inside": (lambda: gguf(array(0, 255 * MIB), 255 * MIB, keys=1), READ_IN_FULL),
    "keys": (lambda: gguf(keys=2**18), f"{2**18 + 1} keys, expected at most {2**18}"),
    "keys inside": (
        lambda: gguf(*(number(b"%d" % n, 0) for n in shuffled(2**18 - 1)), keys=2**18 - 1),
        READ_IN_FULL,
    ),
    "tensors": (lambda: gguf(tensors=2**18 + 1), f"tensors, expected at most {2**18}"),
    "tensors inside": (
        lambda: gguf(*(record(b"%0120d" % n) for n in shuffled(2**18)), tensors=2**18),
        READ_IN_FULL,
    ),
    "name": (lambda: gguf(struct.pack("<Q", 2**16), 2**16, keys=1), "expected at most 65535"),
    "names": (lambda: gguf(*long_names(513), keys=513), f"expected at most {32 * MIB}"),
    "names inside": (lambda: gguf(*long_names(500), keys=500), READ_IN_FULL),
    "string": (lambda: gguf(*long_strings([64 * MIB + 1]), keys=2), f"at most {64 * MIB}"),
    "strings inside": (lambda: gguf(*long_strings([64 * MIB] * 3), keys=6), READ_IN_FULL),
    "items": (lambda: gguf(array(8, 2**22 + 1), 2**30, keys=1), f"expected at most {2**22}"),
    "items inside": (lambda: gguf(array(9, 2**22), 12 * 2**22, keys=1), READ_IN_FULL),
    "nesting": (lambda: gguf(array(9, 1), struct.pack("<IQ", 9, 1) * 4, keys=1), "more than 4"),
    "dimensions": (lambda: gguf(record(b"t", dims=(1,) * 5), tensors=1), "expected at most 4"),
    "architecture": (lambda: [*gguf()[:-1], string(b"x" * 257)], "a string of at most 256 bytes"),
    "splits": (lambda: gguf(number(b"split.count", 2**16), keys=1), "holds 65536, expected a u16"),
    "banks": (lambda: gguf_banks(1025), "1025 banks of experts, expected at most 1024"),
    "experts": (
        lambda: gguf(
            record(b"blk.0.ffn_up_exps.weight", 0, (1, 1, 2**20 + 1)),
            record(b"blk.0.ffn_down_exps.weight", 8 * MIB, (1, 1, 2**20 + 1)),
            16 * MIB,
            tensors=2,
        ),
        f"experts, expected at most {2**20}",
    ),
    "token map": (
        lambda: [
            *gguf(keys=4)[:-1],
            string(b"deepseek41"),
            string(b"deepseek41.engram.encoding") + b"\x08\0\0\0" + string(b"e4m3_e8m0_32_row264"),
            array(0, 1, b"deepseek41.engram.layer_ids") + b"\1",
            array(0, 24, b"deepseek41.engram.primes") + b"\2" * 24,
            array(0, 2**24 + 1, b"deepseek41.engram.token_map"),
            2**24 + 1,
        ],
        f"entries, expected 1 to {2**24}",
    ),
}


@pytest.mark.parametrize("case", GGUFS)
def test_gguf(capped, case):
    parts, phrase = GGUFS[case]
    capped.assert_refused(write(capped.scratch / "model.gguf", parts()), phrase)


@pytest.mark.parametrize("case", ["header", "string", "items"])
def test_a_gguf_that_announces_too_much_is_not_read(capped, case):
    with reading_at_most(MIB):
        test_gguf(capped, case)


def test_a_gguf_with_as_many_banks_as_allowed_opens(capped):
    path = write(capped.scratch / "model.gguf", gguf_banks(1024))
    assert len(capped.report("inspect", path)["experts"]) == 1024


def test_the_files_of_a_split_gguf_share_the_limits(capped):
    for index in (1, 0):
        split = number(b"split.count", 2) + number(b"split.no", index)
        path = capped.scratch / f"m-0000{index + 1}-of-00002.gguf"
        write(path, gguf(split, array(0, 129 * MIB), 129 * MIB, keys=3))
    capped.assert_refused(path, "m-00002", "bytes of header after", f"at most {256 * MIB}")


def members(count, value, name=b"%d"):
    return b"{" + b",".join(b'"' + name % n + b'":' + value for n in range(count)) + b"}"


def header(count, name=b"%d"):
    return string(members(count, b'{"dtype":"U8","shape":[],"data_offsets":[0,1]}', name)) + b"\0"


def index(count, value=b'"a"', name=b"%d"):
    return b'{"weight_map":' + members(count, value, name) + b"}"


def own_files(count):
    return json.dumps({"weight_map": {n: str(n) for n in range(count)}}).encode()


def nested(depth):
    return b"[" * depth + b"]" * depth


FOLDERS = {
    "header": (lambda: {FILE: [struct.pack("<Q", 64 * MIB + 1), 65 * MIB]}, "the limit is"),
    "index": (lambda: {INDEX: [64 * MIB + 1]}, f"expected at most {64 * MIB}"),
    "config": (lambda: {"config.json": [64 * MIB + 1]}, f"expected at most {64 * MIB}"),
    "all headers": (
        lambda: {
            INDEX: [own_files(5)],
            **{str(n): [struct.pack("<Q", 52 * MIB), 52 * MIB] for n in range(5)},
        },
        f"bytes of headers, expected at most {256 * MIB}",
    ),
    "all headers inside": (
        lambda: {
            INDEX: [own_files(4)],
            **{str(n): [header(2**18, b"%d.%%0190d" % n)] for n in range(4)},
        },
        READ_IN_FULL,
    ),
    "files": (lambda: {INDEX: [own_files(2**16 + 1)]}, "more than 65536 files"),
    "files inside": (lambda: {INDEX: [own_files(2**16)]}, READ_IN_FULL),
    "tensors of a file": (lambda: {FILE: [header(2**20 + 1)]}, f"more than {2**20} tensors"),
    "tensors of a file inside": (lambda: {FILE: [header(2**20)]}, READ_IN_FULL),
    "tensors of the index": (lambda: {INDEX: [index(2**20 + 1)]}, f"more than {2**20} members"),
    "tensors of the index inside": (lambda: {INDEX: [index(2**20)]}, READ_IN_FULL),
    "tensors of all files": (
        lambda: {INDEX: [own_files(2)], **dict.fromkeys("01", (header(2**19 + 1),))},
        f"list more than {2**20} tensors",
    ),
    "banks": (
        lambda: {INDEX: [index(2**20, name=b"layers.%d.experts.0.w1")]},
        "more than 1024 modules",
    ),
    "table modules": (
        lambda: {INDEX: [index(1025, name=b"layers.%d.ple.ple_embedding.x")]},
        "more than 1024 modules",
    ),
    "keys": (lambda: {"config.json": [members(2**16 + 1, b"0")]}, "more than 65536 members"),
    "keys inside": (lambda: {"config.json": [members(2**16, nested(500))]}, READ_IN_FULL),
    "nesting that is passed over": (
        lambda: {
            "config.json": [b'{"a":NaN,"b":', nested(31 * MIB), b"}"],
            FILE: [string(b'{"__metadata__":' + nested(31 * MIB) + b"}")],
        },
        READ_IN_FULL,
    ),
    "setting": (
        lambda: {"config.json": [b'{"ple_layer_ids":[', b"1," * (31 * MIB), b"1]}"]},
        "bytes, expected at most 65536",
    ),
    "family": (lambda: {"config.json": [b'{"model_type":"', b"x" * 257, b'"}']}, "at most 256"),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_folder(capped, case):
    files, phrase = FOLDERS[case]
    own = files()
    single = {} if INDEX in own else {FILE: [header(0)]}
    for name, parts in {"config.json": [b"{}"], **single, **own}.items():
        write(capped.scratch / name, parts)
    capped.assert_refused(capped.scratch, phrase)


@pytest.mark.parametrize("case", ["header", "index", "config", "all headers"])
def test_a_folder_that_announces_too_much_is_not_read(capped, case):
    with reading_at_most(MIB):
        test_folder(capped, case)


WIDEST = {"ngram_size": 9, "heads_per_ngram": 256, "ple_embed_dim": 2048}


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"ple_layer_ids": list(range(1, 66))}, "expected at most 64 layers"),
        ({"ngram_size": 17}, "expected 2 to 16"),
        ({"heads_per_ngram": 257}, "expected 1 to 256"),
        ({"ple_embed_dim": 2**20 + 16}, f"expected 1 to {2**20}"),
        ({"ngram_vocab_size_base": 2**44 + 1}, f"expected 1 to {2**44}"),
        ({**WIDEST, "ple_layer_ids": [1, 2, 3]}, "expected at most 4096 heads in all"),
        ({**WIDEST, "ple_layer_ids": [1, 2], "ngram_vocab_size_base": 2**44}, "table is absent"),
        ({"eos_token_id": json.loads(nested(200))}, "eos_token_id: recursion limit"),
    ],
)
def test_geometry(capped, changes, phrase):
    config = {**QWEN.config, **changes}
    capped.assert_refused(save_folder(capped.scratch, config, {"x": np.ones(1, bfloat16)}), phrase)


@pytest.mark.parametrize(
    ("tokens", "phrase"),
    [
        (lambda: map(str, range(2**20 + 1)), f"more than {2**20} members"),
        (lambda: ["x" * (4 * MIB + 1)], f"expected at most {2**20} and {4 * MIB}"),
        (lambda: (f"{n:x}" for n in range(850_000)), "its tokens compress to 850000 ids"),
        # No character becomes longer when it is normalised.
        (lambda: ["\ufdfa" * (4 * MIB // 3)], "its tokens compress to 1 ids"),
    ],
    ids=["count", "bytes", "count inside", "bytes inside"],
)
def test_tokenizer(capped, tokens, phrase):
    official = Official.random()
    official.tokenizer = {"model": {"vocab": {token: n for n, token in enumerate(tokens())}}}
    capped.assert_refused(official.save(capped.scratch), phrase)


def bomb(piece, count):
    return [gzip.compress(piece)] * count


TEXTS = {
    "bytes": ("--tokens", lambda: [128 * MIB + 1], f"expected at most {128 * MIB}"),
    "gzip bomb": ("--tokens", lambda: bomb(b" " * 16 * MIB, 4096), f"more than {128 * MIB} bytes"),
    "bytes inside": ("--tokens", lambda: [*bomb(b" " * MIB, 127), *bomb(b"x", 1)], "found `x`"),
    "values": ("--tokens", lambda: [b"0 " * (2**25 + 1)], f"more than {2**25} values"),
    "values inside": ("--mask", lambda: [b"1 " * 2**25], f"the mask has {2**25} entries"),
    "UTF-16 inside": ("--tokens", lambda: bomb("\ufeff\u3042".encode("utf-16-le") * MIB, 32), "`"),
    "Latin-1 inside": ("--tokens", lambda: bomb(b"\xe9" * MIB, 128), "found `"),
    "comments inside": ("--tokens", lambda: bomb(b"#\n" * MIB, 64), "holds no values"),
    "floats inside": ("--mask", lambda: [b"1e0 " * 2**25], f"the mask has {2**25} entries"),
    "trace inside": ("--trace", lambda: [HEADER, b"[[0]]\n" * (21 * MIB), b"x"], "found `x`"),
    "long word": ("--tokens", lambda: [b"1" * 64 * MIB], "found `1111"),
    "nesting": ("--tokens", lambda: [b"[" * MIB], "nest more than 8 deep"),
    "trace bomb": ("--trace", lambda: bomb(b"\n" * 16 * MIB, 4096), f"more than {128 * MIB} bytes"),
    "trace header": ("--trace", lambda: [b"{", b" " * MIB, b"}"], f"expected at most {MIB}"),
    "trace nesting": ("--trace", lambda: [HEADER, b"[" * MIB], "nest more than 8 deep"),
    "config": ("--config", lambda: [MIB + 1], f"expected at most {MIB}"),
    "pipeline": ("--pipeline", lambda: [MIB + 1], f"expected at most {MIB}"),
    "toml nesting": ("--config", lambda: [b"a=", b"[" * (MIB - 2)], "line 1"),
    "toml dots": ("--config", lambda: [b"a." * (MIB // 2 - 2), b"a=1"], "line 1"),
    "toml tables": ("--pipeline", lambda: [b"[[thread]]\nactors=[]\n" * 49_000], "has no actors"),
    "toml errors": ("--config", lambda: [b"=\n" * (MIB // 2)], "line 1"),
}


def command(cli, flag, path):
    """Gives `path` for `flag`, and a good file for any other input."""
    if flag == "--trace":
        model = write(cli.scratch / "model.gguf", gguf_banks(1))
        return ["replay", model, "--slots=1", "--cache-mib=1", flag, path]
    inputs = {"--tokens": write(cli.scratch / "good", [b"1 2 3"]), flag: path}
    return ["gather", QWEN.save(cli.scratch), *(part for pair in inputs.items() for part in pair)]


@pytest.mark.parametrize("case", TEXTS)
def test_text(capped, case):
    flag, parts, phrase = TEXTS[case]
    assert phrase in capped.refusal(*command(capped, flag, write(capped.scratch / "in", parts())))


@pytest.mark.parametrize("case", ["bytes", "config", "pipeline"])
def test_a_text_file_that_is_too_large_is_not_read(capped, case):
    with reading_at_most(MIB):
        test_text(capped, case)


@pytest.mark.parametrize("flag", ["--tokens", "--mask", "--trace", "--config", "--pipeline"])
def test_what_is_not_a_file(capped, flag):
    os.mkfifo(capped.scratch / "pipe")
    for path, phrase in [
        (capped.scratch / "pipe", "it is a pipe that nothing was written to"),
        ("/dev/zero", "it is a device or a socket, expected a file or a pipe"),
        (capped.scratch, "it is a folder"),
    ]:
        assert phrase in capped.refusal(*command(capped, flag, path))


def test_a_checkpoint_that_is_not_a_file(capped):
    os.mkfifo(capped.scratch / "pipe")
    capped.assert_refused(capped.scratch / "pipe", "it is a pipe, expected a regular file")
    capped.assert_refused("/dev/zero", "it is a device, expected a regular file")


def test_an_endless_pipe(capped):
    with subprocess.Popen(["yes", "1"], stdout=subprocess.PIPE) as writer:
        process = capped.start(*command(capped, "--tokens", "/dev/stdin"), stdin=writer.stdout)
        assert f"more than {128 * MIB} bytes" in process.communicate()[1]


def has_reopened_stdin(process):
    descriptors = Path(f"/proc/{process.pid}/fd")
    # A descriptor may be closed while they are listed.
    with contextlib.suppress(FileNotFoundError):
        targets = [os.readlink(descriptor) for descriptor in descriptors.iterdir()]
        return targets.count(os.readlink(descriptors / "0")) > 1
    return False


def test_a_slow_writer_is_waited_for(cli):
    process = cli.start(*command(cli, "--tokens", "/dev/stdin"), "--json", stdin=subprocess.PIPE)
    wait_until(process, lambda: has_reopened_stdin(process))
    # A pipe with no writer is refused a second after it is opened. This one has a writer.
    time.sleep(1.2)
    assert json.loads(process.communicate("1 2")[0])["tokens"] == 2
