"""Downloads as their tools leave them, finished or not."""

import hashlib
import os
import subprocess
import time

COMMIT = "1" * 40
# The Hub keeps larger files outside git.
LARGE_SUFFIXES = (".safetensors", ".gguf")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def sha256sum(folder, *arguments):
    return subprocess.check_output(["sha256sum", *map(str, arguments)], cwd=folder)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def etag(path, git_hash=hashlib.sha1):
    content = path.read_bytes()
    if path.suffix in LARGE_SUFFIXES:
        return sha256(path)
    return git_hash(b"blob %d\0" % len(content) + content).hexdigest()


def _link(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))


def into_cache(folder, cache, shared=False, git_hash=hashlib.sha1):
    """Moves the files into a Hugging Face cache, and returns the snapshot."""
    repository = cache / "models--an--example"
    snapshot = repository / "snapshots" / COMMIT
    for path in files_in(folder):
        stored = blob = repository / "blobs" / etag(path, git_hash)
        if shared and path.suffix in LARGE_SUFFIXES:
            xet_hash = hashlib.sha256(blob.name.encode()).hexdigest()
            stored = cache / "blobs" / xet_hash[:2] / xet_hash
            _link(blob, stored)
        stored.parent.mkdir(parents=True, exist_ok=True)
        path.rename(stored)
        _link(snapshot / path.relative_to(folder), blob)
    return snapshot


def as_local_dir(folder, age_seconds=0):
    """Adds the records of a download with `--local-dir`."""
    for path in files_in(folder):
        record = folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata"
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{COMMIT}\n{etag(path)}\n{time.time() - age_seconds}\n")
    return folder


def flip_last_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def keep_a_fifth(path, how):
    """`how` is `sparse`, `reserved`, or `reserved and read`, which caches the zeros."""
    content = path.read_bytes()
    with open(path, "wb") as file:
        if how == "sparse":
            file.truncate(len(content))
        else:
            os.posix_fallocate(file.fileno(), 0, len(content))
        file.write(content[: len(content) // 5])
    if how == "reserved and read":
        path.read_bytes()
