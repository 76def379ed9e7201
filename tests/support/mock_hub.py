"""A Hugging Face hub on loopback, which can be told to misbehave."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, dict[str, bytes]] = {}
        self.downloads: list[tuple[str, int]] = []  # each request's file and first byte
        self.bytes_sent = 0
        self.cut_after: int | None = None  # bytes of each response
        self.fail_from: int | None = None  # no byte at or past this offset is ever sent
        self.ignore_range = False
        self.corrupt = False
        self.gated = False
        self.down = False
        self.token: str | None = None  # if set, any other gets 401, and so does none if `private`
        self.private = False
        self.limited: dict[str, dict[str, str]] = {}  # the headers of a 429, by service
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        hub, path = self.server, unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(/api/models|/cdn|)/([^/]+/[^/]+)(/\w+/\w+)?/?(.*)", path)
        if hub.down:
            return self._send(503)
        if route is None or route[2] not in hub.repos:
            return self._send(404)
        service, repo, revision, name = route.groups()
        files, given = hub.repos[repo], self.headers.get("Authorization")
        if given != f"Bearer {hub.token}" and (hub.private or (hub.token and given)):
            return self._send(401)
        if service in hub.limited:
            return self._send(429, headers=hub.limited[service])
        if service == "/api/models":
            info = {"id": repo, "sha": hashlib.sha1(repr(sorted(files)).encode()).hexdigest()}
            tree = [_describe(name, data) for name, data in files.items()]
            return self._send(200, json.dumps(tree if revision else info).encode())
        if hub.gated:
            return self._send(403)
        if service == "":
            return self._send(302, headers={"Location": f"/cdn{self.path}"})
        return self._send_file(name, files[name])

    def _send_file(self, name: str, data: bytes) -> None:
        hub = self.server
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start, end = int(first), min(int(last) + 1, len(data)) if last else len(data)
        hub.downloads.append((name, start))
        start, end = (0, len(data)) if hub.ignore_range else (start, end)
        stop = end if hub.fail_from is None else min(end, hub.fail_from)
        body = (data[::-1] if hub.corrupt else data)[start:stop][: hub.cut_after]
        hub.bytes_sent += len(body)
        status = 200 if end - start == len(data) else 206
        with suppress(ConnectionError):  # a reader of headers leaves once it has enough
            self._send(status, body, {"Content-Length": str(end - start)})

    def _send(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args: object) -> None:
        pass


def _describe(name: str, data: bytes) -> dict[str, object]:
    size = len(data)
    data = data if isinstance(data, bytes) else name.encode()  # a mapped file is too large to hash
    entry = {"type": "file", "path": name, "size": size, "oid": hashlib.sha1(data).hexdigest()}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": size, "pointerSize": 134}
    return {**entry, "lfs": lfs} if name.endswith((".gguf", ".safetensors")) else entry
