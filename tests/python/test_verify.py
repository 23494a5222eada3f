"""`understage verify`, against hashlib, sha256sum and the Hugging Face client."""

import hashlib
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import downloads
import machine
from cli import TIMEOUT_SECONDS, wait_until
from denials import report_without
from downloads import flip_last_bit, keep_a_fifth, sha256, sha256sum
from expert_files import Q2, save_gguf
from qwen_files import INDEX, save_folder

SHARDS = [f"model-{number:05}-of-00003.safetensors" for number in (1, 2, 3)]
SHARD = SHARDS[1]
GOOD = ("match", "no_record")


@pytest.fixture
def folder(tmp_path):
    """A dense model, which no engine would serve. Its tensors have five dimensions."""
    rng = np.random.default_rng(5)
    tensors = {f"w{n}": rng.integers(1, 256, (2, 2, 2, 2, 20_001), np.uint8) for n in range(3)}
    return save_folder(tmp_path / "dense", {"model_type": "dense"}, tensors, files=3)


@pytest.fixture
def parts(tmp_path):
    subfolder = tmp_path / "repository" / "Q2"
    subfolder.mkdir(parents=True)
    return save_gguf(subfolder / "model.gguf", {0: Q2, 1: Q2}, split_max_tensors=3)


def verify(cli, *arguments):
    """Each file's report by its name. The status and the errors must agree with them."""
    result = cli.run("verify", *arguments, "--json")
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    bad = [file for file in report["files"] if file["verdict"] not in GOOD]
    assert (result.returncode, report["whole"]) == ((1, False) if bad else (0, True))
    assert [file for file in report["files"] if file["problems"]] == bad
    assert all(file["path"] in result.stderr for file in bad)
    return {Path(file["path"]).name: file for file in report["files"]}


def verdicts(cli, *arguments):
    return {name: file["verdict"] for name, file in verify(cli, *arguments).items()}


def shards(verdict, **others):
    return {**dict.fromkeys(SHARDS, verdict), **others}


def test_with_no_record_it_prints_the_digests_and_says_so(cli, folder):
    assert verdicts(cli, folder) == shards("no_record")
    *lines, summary = cli.succeed("verify", folder).splitlines()
    expected = [["no_record", sha256(folder / name), str(folder / name)] for name in SHARDS]
    assert [line.split() for line in lines] == expected
    assert "not compared" in summary


@pytest.mark.parametrize("size", [0, 1, 4096, 4 << 20, (20 << 20) + 1])
def test_a_file_of_any_length_gets_its_digest(cli, tmp_path, size):
    path = tmp_path / "model.gguf"
    path.write_bytes(np.random.default_rng(size).bytes(size))
    assert verify(cli, path)[path.name]["sha256"] == sha256(path)


DAMAGE = {
    "sparse": (lambda path: keep_a_fifth(path, "sparse"), "holes"),
    "reserved": (lambda path: keep_a_fifth(path, "reserved and read"), "holes"),
    "zeros": (lambda path: path.write_bytes(bytes(path.stat().st_size)), "damaged"),
    "truncated": (lambda path: os.truncate(path, path.stat().st_size - 100), "damaged"),
    "empty": (lambda path: os.truncate(path, 0), "damaged"),
    "pointer": (lambda path: path.write_text("version 1\noid sha256:00\nsize 1\n"), "damaged"),
    "missing": (Path.unlink, "unreadable"),
    "dangling": (lambda path: (path.unlink(), path.symlink_to("gone")), "unreadable"),
    "pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "unreadable"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_shard_is_named_without_a_record(cli, folder, kind):
    damage, verdict = DAMAGE[kind]
    damage(folder / SHARD)
    assert verdicts(cli, folder) == {**shards("no_record"), SHARD: verdict}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("bad", [0, 1])
def test_a_bad_part_is_named_without_a_record(cli, parts, kind, bad):
    damage, verdict = DAMAGE[kind]
    damage(parts[bad])
    expected = {**{path.name: "no_record" for path in parts}, parts[bad].name: verdict}
    assert verdicts(cli, parts[1 if kind == "missing" and bad == 0 else 0]) == expected
    assert verdicts(cli, parts[0].parent.parent) == expected


def test_a_part_under_another_name_is_not_a_whole_model(cli, parts):
    renamed = parts[0].rename(parts[0].with_name("model.gguf"))
    assert "splits" in verify(cli, renamed)[renamed.name]["problems"][0]


@pytest.mark.parametrize("name", [INDEX, "config.json"])
@pytest.mark.parametrize("kind", ["zeros", "empty", "missing", "dangling"])
def test_bad_metadata_is_named(cli, folder, name, kind):
    damage, verdict = DAMAGE[kind]
    damage(folder / name)
    assert verdicts(cli, folder) == {**shards("no_record"), name: verdict}


def test_a_path_with_no_weights_is_refused(cli, tmp_path):
    assert "absent" in cli.refusal("verify", tmp_path / "absent")
    (tmp_path / "config.json").write_text("{}")
    assert "no weights" in cli.refusal("verify", tmp_path)


@pytest.mark.parametrize("shared", [False, True])
def test_the_hugging_face_cache(cli, folder, tmp_path, shared):
    snapshot = downloads.into_cache(folder, tmp_path / "cache", shared)
    assert verdicts(cli, snapshot) == shards("match")
    (tmp_path / SHARD).symlink_to(snapshot / SHARD)
    assert verdicts(cli, tmp_path / SHARD) == {SHARD: "match"}

    recorded = sha256(snapshot / SHARD)
    flip_last_bit(snapshot / SHARD)
    file = verify(cli, snapshot)[SHARD]
    assert (file["verdict"], file["recorded_sha256"]) == ("mismatch", recorded)
    assert file["sha256"] == sha256(snapshot / SHARD)


def test_a_git_id_of_64_digits_is_no_mismatch(cli, folder, tmp_path):
    snapshot = downloads.into_cache(folder, tmp_path / "cache", git_hash=hashlib.sha256)
    assert set(verdicts(cli, snapshot).values()) == {"match"}
    (snapshot / "config.json").write_text("{}")
    assert verdicts(cli, snapshot)["config.json"] == "mismatch"


@pytest.mark.parametrize("age_seconds", [-60, 60])
def test_a_local_dir_with_a_gguf_in_a_subfolder(cli, parts, age_seconds):
    downloads.as_local_dir(parts[0].parent.parent, age_seconds)
    assert verdicts(cli, parts[0]) == {path.name: "match" for path in parts}
    flip_last_bit(parts[1])
    [problem] = verify(cli, parts[0])[parts[1].name]["problems"]
    assert f"download/Q2/{parts[1].name}.metadata" in problem
    assert ("modified after its download" in problem) == (age_seconds > 0)


@pytest.mark.full
def test_the_clients_own_records(cli, folder, tmp_path):
    from huggingface_hub import _local_folder
    from huggingface_hub.file_download import _create_symlink
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    cache = tmp_path / "cache"
    blob = cache / "models--an--example" / "blobs" / sha256(folder / SHARD)
    link = blob.parent.parent / "snapshots" / downloads.COMMIT / SHARD
    blob.parent.mkdir(parents=True)
    link.parent.mkdir(parents=True)
    shutil.copyfile(folder / SHARD, blob)
    assert publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="ab" * 32, cache_dir=cache, expected_size=blob.stat().st_size
    )
    _create_symlink(str(blob), str(link))
    assert verdicts(cli, link) == {SHARD: "match"}

    for path in downloads.files_in(folder):
        etag = downloads.etag(path)
        _local_folder.write_download_metadata(folder, path.name, downloads.COMMIT, etag)
    assert verdicts(cli, folder) == shards("match")


SUMS = {
    "text": lambda folder: sha256sum(folder, *SHARDS),
    "binary": lambda folder: sha256sum(folder, "--binary", *SHARDS),
    "tag": lambda folder: sha256sum(folder, "--tag", *SHARDS),
    "dot": lambda folder: sha256sum(folder, *(f"./{name}" for name in SHARDS)),
    "absolute": lambda folder: sha256sum(folder, *(folder / name for name in SHARDS)),
    "from above": lambda folder: sha256sum(folder.parent, *(f"dense/{name}" for name in SHARDS)),
    "elsewhere": lambda folder: sha256sum(folder, *SHARDS).replace(b"  ", b"  /far/away/"),
    "windows": lambda folder: "".join(
        f"{sha256(folder / name).upper()} *.\\{name}\r\n" for name in SHARDS
    ).encode("utf-16"),
    "edited": lambda folder: b"\xef\xbb\xbf# caf\xe9\n\n" + sha256sum(folder, *SHARDS).strip(),
}


@pytest.mark.parametrize("form", SUMS)
def test_a_sha256sum_file_by_flag_or_beside(cli, folder, tmp_path, form):
    sums = tmp_path / "digests"
    sums.write_bytes(SUMS[form](folder))
    flip_last_bit(folder / SHARD)
    expected = {**shards("match"), SHARD: "mismatch"}
    assert verdicts(cli, folder, "--sha256sums", sums) == expected
    sums.rename(folder / "SHA256SUMS")
    assert verdicts(cli, folder) == expected


@pytest.mark.parametrize("options", [[], ["--tag"]])
def test_other_files_that_it_names_are_checked(cli, folder, options):
    names = ["a (b) = c", "back\\slash", "line\nbreak", "gone"]
    for name in [*names, "SHA256SUMS"]:
        (folder / name).write_text(name)
    (folder / "SHA256SUMS").write_bytes(sha256sum(folder, *options, *names, SHARD, "SHA256SUMS"))
    (folder / "gone").unlink()
    expected = {**shards("no_record", gone="unreadable"), SHARD: "match"}
    assert verdicts(cli, folder) == {**expected, **dict.fromkeys(names[:3], "match")}


@pytest.mark.parametrize("line", ["{digest}", "{digest}  -\n", "{digest}  {name}\n"])
def test_a_file_named_after_the_weights(cli, parts, line):
    for path in parts:
        text = line.format(digest=sha256(path), name=path.name)
        path.with_name(f"{path.name}.sha256").write_text(text)
    assert verdicts(cli, parts[0]) == {path.name: "match" for path in parts}


def test_a_namesake_in_another_folder_is_not_confused(cli, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    flip_last_bit(other / SHARD)
    sums = tmp_path / "digests"
    sums.write_bytes(sha256sum(tmp_path, f"dense/{SHARD}", f"other/{SHARD}"))
    for checkpoint in (folder, other):
        assert verdicts(cli, checkpoint, "--sha256sums", sums)[SHARD] == "match"

    other.rename(folder / "other")
    (folder / "SHA256SUMS").write_bytes(sha256sum(folder, f"other/{SHARD}"))
    assert verdicts(cli, folder / SHARD) == {SHARD: "no_record"}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "names none"),
        (f"{'0' * 64}  config.json\n{'0' * 64}  another.gguf\n", "names none"),
        (f"\n{'0' * 32}  {SHARD}\n", "line 2: found `0000"),
    ],
)
def test_a_sha256sum_file_that_is_of_no_use_is_refused(cli, folder, tmp_path, text, phrase):
    (tmp_path / "digests").write_text(text)
    assert phrase in cli.refusal("verify", folder, "--sha256sums", tmp_path / "digests")


def test_holes_pass_if_the_digest_matches(cli, folder):
    keep_a_fifth(folder / SHARD, "sparse")
    (folder / "SHA256SUMS").write_bytes(sha256sum(folder, *SHARDS))
    file = verify(cli, folder)[SHARD]
    assert file["verdict"] == "match"
    assert file["hole_bytes"] > file["bytes"] // 2


@pytest.mark.parametrize("direct", [True, False])
def test_the_page_cache_is_not_filled(cli, direct):
    path = cli.scratch / "model.gguf"
    cli.succeed("synth", "deepseek", path, "--size=32MiB")
    if machine.is_in_memory(path):
        pytest.skip("this file system is the page cache")
    digest = sha256(path)
    machine.evict(path)
    if direct:
        report = cli.report("verify", path)
    else:
        report = report_without("direct_io", cli, "verify", path)
    assert report["files"][0]["sha256"] == digest
    # Only the header may be there.
    assert machine.cached_pages(path).mean() < 0.05


def test_many_files_need_few_descriptors(cli, tmp_path):
    tensors = {f"w{number}": np.ones(3, np.uint8) for number in range(131)}
    cli.limits[resource.RLIMIT_NOFILE] = 32
    assert len(verify(cli, save_folder(tmp_path, {}, tensors, files=131))) == 131


def test_a_terminal_gets_a_bar_and_ctrl_c_stops_it(cli, parts):
    # Hashing this much would take hours.
    os.truncate(parts[0], 8 << 40)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = [cli.binary, "verify", parts[0]]
    environment = {**os.environ, "TERM": "xterm"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment)
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb"):
        try:
            wait_until(process, lambda: b"TiB" in (screen.read(1 << 16) or b""))
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
        assert (process.returncode, output) == (1, b"")
        assert b"interrupted" in screen.readall()
