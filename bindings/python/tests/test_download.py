"""`verify_download`, and the warning about a file with holes."""

import hashlib
import os
import shutil
import signal

import pytest

import understage


@pytest.fixture
def copy(experts_file, tmp_path):
    return shutil.copyfile(experts_file, tmp_path / "model.gguf")


def test_a_file_is_compared_with_its_record(copy, tmp_path):
    digest = hashlib.sha256(copy.read_bytes()).hexdigest()
    size = copy.stat().st_size
    steps = []
    report = understage.verify_download(copy, progress=lambda *step: steps.append(step))
    [file] = report.files
    assert report.is_whole
    assert (file.path, file.verdict, file.sha256, file.nbytes) == (copy, "no_record", digest, size)
    assert (file.problems, file.recorded_sha256, file.recorded_in) == ((), None, None)
    assert (steps[0], steps[-1]) == ((0, size), (size, size))

    sums = tmp_path / "digests"
    sums.write_text(f"{digest}  model.gguf\n")
    [file] = understage.verify_download(copy, sha256sums=sums).files
    assert (file.verdict, file.recorded_sha256, file.recorded_in) == ("match", digest, sums)


def test_holes_are_reported_and_refused(copy):
    size = copy.stat().st_size
    os.truncate(copy, size // 5)
    os.truncate(copy, size)
    report = understage.verify_download(str(copy))
    [file] = report.files
    assert (report.is_whole, file.verdict) == (False, "holes")
    assert file.hole_bytes > size // 2
    with pytest.raises(understage.CheckpointError, match=r"tensor blk\.\S+ has a hole at byte"):
        understage.open(copy, slots=8)
    with understage.open(copy, slots=8, config={"io": {"check_download": False}}) as engine:
        assert any(warning.startswith(file.problems[0]) for warning in engine.info.warnings)


def test_a_path_that_is_absent_raises(tmp_path):
    with pytest.raises(understage.ReadError, match="absent"):
        understage.verify_download(tmp_path / "absent")


def test_an_exception_from_progress_stops_it(copy):
    with pytest.raises(ZeroDivisionError):
        understage.verify_download(copy, progress=lambda done, total: 1 / 0)


def test_a_signal_stops_it_without_a_progress_callback(copy):
    # Hashing this much would take many hours.
    os.truncate(copy, 8 << 40)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            understage.verify_download(copy)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
