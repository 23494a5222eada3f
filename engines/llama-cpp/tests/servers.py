"""A llama-server, or whatever starts one, in a process group of its own."""

import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PROMPT = [5, 80, 9, 33]


class Server:
    def __init__(self, child, port, log):
        self.child, self.port, self.log = child, port, log

    def ask(self, path, body=None):
        data = body and json.dumps(body).encode()
        with DIRECT.open(f"http://127.0.0.1:{self.port}/{path}", data, timeout=240) as response:
            return json.load(response)

    def answer(self, prompt=PROMPT, **more):
        body = {"n_predict": 6, "temperature": 0, "cache_prompt": False, "return_tokens": True}
        return self.ask("completion", {"prompt": prompt, **body, **more})

    def tokens(self, prompt=PROMPT, **more):
        return self.answer(prompt, **more)["tokens"]

    def context(self):
        return self.ask("props")["default_generation_settings"]["n_ctx"]

    def wait_until_ready(self):
        deadline = time.monotonic() + 600
        while True:
            assert self.child.poll() is None, self.log.read_text()[-3000:]
            assert time.monotonic() < deadline
            with suppress(OSError):
                return self.ask("health")
            time.sleep(0.05)

    def mib(self, counter):
        """Of each process in the group, such as its `VmRSS` or its peak, `VmHWM`."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, TypeError):
                if os.getpgid(int(folder.name)) == self.child.pid:
                    status = (folder / "status").read_text()
                    found.append(int(re.search(rf"{counter}:\s*(\d+)", status)[1]) / 1024)
        return found

    def stop(self):
        os.killpg(self.child.pid, signal.SIGTERM)
        assert self.child.wait(timeout=60) == 0, self.log.read_text()[-3000:]


@contextmanager
def server(command, log, env=None, **options):
    """It adds the server's address to the command, waits until it is ready, and ends it cleanly."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = [*command, "--host", "127.0.0.1", "--port", port]
    environment = {**os.environ, "LLAMA_CACHE": str(log.parent / "cache"), **(env or {})}
    with log.open("w") as errors:
        child = subprocess.Popen(
            list(map(str, arguments)),
            stdout=errors,
            stderr=errors,
            env=environment,
            start_new_session=True,
            **options,
        )
    running = Server(child, port, log)
    try:
        running.wait_until_ready()
        yield running
        running.stop()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        while running.mib("VmRSS"):
            time.sleep(0.05)
