"""A local server that answers as the Hugging Face hub does, with a second one as its CDN."""

import contextlib
import json
import re
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 3
PIECE = 1 << 16


@dataclass
class Request:
    is_for_cdn: bool
    path: str
    authorization: str | None
    sent: int = 0


class Hub:
    """It serves each `owner/name` folder under `root`."""

    def __init__(self, root, certificate=None):
        self.root = Path(root)
        self.requests = []
        # If it is set, the list of files is public and the files need this token.
        self.gate = None
        self.honours_ranges = True
        # Each is a status and headers, for one request in place of its usual answer. None hangs.
        self.faults = []
        self.closing = threading.Event()
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler, False) for _ in range(2)]
        for server in self.servers:
            server.hub, server.request_queue_size = self, 128
            server.server_bind()
            server.server_activate()
            if certificate:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(certificate)
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        scheme = "https" if certificate else "http"
        self.url, self.cdn = (f"{scheme}://127.0.0.1:{each.server_port}" for each in self.servers)

    def close(self):
        self.closing.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def sent(self, word=""):
        return sum(request.sent for request in self.requests if word in request.path)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = unquote(url.path)
        self.record = Request(self.server is hub.servers[1], path, self.headers["Authorization"])
        hub.requests.append(self.record)
        if hub.faults:
            fault = hub.faults.pop(0)
            return self.answer(*fault) if fault else hub.closing.wait()
        if self.record.is_for_cdn:
            return self.send_file(hub.root / path[1:])
        if path.startswith("/api/resolve-cache/"):
            return self.send_file(hub.root / path.removeprefix("/api/resolve-cache/"))
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve)/([^/]+)/?(.*)"
        name, view, revision, file = re.fullmatch(pattern, path).groups()
        if not (hub.root / name).is_dir():
            return self.answer(401, {"X-Error-Message": "Invalid username or password."})
        if revision != "main":
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if view == "tree":
            return self.send_list(name, int(parse_qs(url.query).get("cursor", [0])[0]))
        if hub.gate and self.record.authorization != f"Bearer {hub.gate}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if not (hub.root / name / file).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if file.endswith(".json"):
            return self.answer(307, {"Location": quote(f"/api/resolve-cache/{name}/{file}")})
        self.answer(302, {"Location": f"{hub.cdn}/{quote(f'{name}/{file}')}?signature=secret"})

    def answer(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": length or len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_list(self, name, start):
        hub = self.server.hub
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(hub.root / name)),
                "size": path.stat().st_size,
            }
            for path in sorted((hub.root / name).rglob("*"))
        ]
        more = f"{hub.url}/api/models/{name}/tree/main?recursive=true&cursor={start + PAGE}"
        headers = {"Link": f'<{more}>; rel="next"'} if start + PAGE < len(entries) else {}
        self.answer(200, headers, json.dumps(entries[start : start + PAGE]).encode())

    def send_file(self, path):
        if not path.is_file():
            return self.answer(404, {})
        size = path.stat().st_size
        start, end, status, headers = 0, size, 200, {}
        if self.headers["Range"] and self.server.hub.honours_ranges:
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            end, status = min(last + 1, size), 206
            headers = {"Content-Range": f"bytes {start}-{end - 1}/{size}"}
        self.answer(status, headers, length=end - start)
        with open(path, "rb") as file:
            file.seek(start)
            while piece := file.read(min(PIECE, end - file.tell())):
                self.wfile.write(piece)
                self.record.sent += len(piece)
