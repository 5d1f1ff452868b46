"""A stand-in for an OpenAI-compatible server on 127.0.0.1. Its replies have llama.cpp's form."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content):
    message = {"role": "assistant", "content": content}
    choice = {"finish_reason": "stop", "index": 0, "message": message}
    return 200, {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice]}


def labelled(label):
    return completion(json.dumps({"label": label}))


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = body["messages"][-1]["content"]
        cells = json.loads(content if isinstance(content, str) else content[0]["text"])
        self.server.requests.append({"cells": cells, "body": body, "headers": self.headers})
        status, reply, *headers = self.server.reply(cells)
        written = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with suppress(OSError):  # The client gave up.
            self.send_response(status)
            for name, value in (("Content-Type", "application/json"), *headers):
                self.send_header(name, value)
            self.send_header("Content-Length", len(written))
            self.end_headers()
            self.wfile.write(written)

    def log_message(self, *_):
        pass


@contextmanager
def teaching(reply):
    """A server with a `url`, and the `requests` that it got.

    `reply` takes an input's cells, and gives a status, a body and any headers. It may be replaced.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.reply, server.requests = reply, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
