import os
from pathlib import Path


def test_on_the_fake_driver(run_python, fake_driver, tmp_path):
    """In a process of its own, because the driver aborts on misuse, and torch must not find it."""
    tests = Path(__file__).with_name("on_fake_cuda.py")
    environment = {**os.environ, "LD_LIBRARY_PATH": str(fake_driver), "FAKE_CUDA_DEVICES": "2"}
    run_python("-m", "pytest", "-qs", tests, f"--basetemp={tmp_path}", env=environment)
