"""As much of Hugging Face's HTTP API as a push and a pull use, on loopback and in memory."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server = self.server
        if self.headers.get("Authorization") != "Bearer secret":
            return self.answer(401, {"error": "Invalid credentials"})
        if self.path == "/api/repos/create":
            server.created.append(json.loads(body))
            return self.answer(200, {"url": f"{server.url}/owner/name"})
        if "/preupload/" in self.path:
            files = [
                each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]
            ]
            return self.answer(200, {"files": files})
        if "/commit/" in self.path:
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            server.files |= {each["path"]: base64.b64decode(each["content"]) for each in added}
            return self.answer(
                200, {"commitUrl": f"{server.url}/owner/name/commit/1", "commitOid": server.commit}
            )
        return self.answer(200, {})

    def do_GET(self):
        match = re.fullmatch(r"/owner/name/resolve/\w+/(.+)", self.path)
        if match is None or match[1] not in self.server.files:
            return self.answer(404, {"error": "Not found"})
        return self.answer(200, self.server.files[match[1]])

    do_HEAD = do_GET

    def answer(self, status, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.created = []

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
