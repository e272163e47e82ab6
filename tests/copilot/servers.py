"""OpenAI-compatible endpoints on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Served:
    address: str
    requests: list = field(default_factory=list)

    @property
    def words(self):
        return ["--endpoint", self.address, "--model", "small"]


class Request(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.served.requests.append(self)
        # The client may have given up.
        with suppress(ConnectionError):
            self.server.respond(self)

    def send(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def completion(content, finish_reason="stop"):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
    }
    return json.dumps({"object": "chat.completion", "choices": [choice]}).encode()


@contextmanager
def serving(respond):
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.respond = respond
        server.served = Served(f"http://127.0.0.1:{server.server_port}/v1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.served
        finally:
            server.shutdown()


def saying(content, finish_reason="stop"):
    return serving(lambda request: request.send(completion(content, finish_reason)))
