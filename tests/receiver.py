"""A loopback server that keeps what is posted to it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from loopback import Raw


class Receiver(ThreadingHTTPServer):
    """`answer` makes a `Raw` from a request, or None to hang up. Use it in a `with`."""

    def __init__(self, answer=lambda request: Raw(200)):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.got, self.host = answer, [], f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = SimpleNamespace(path=self.path, headers=dict(self.headers), body=body, json=json.loads(body))
        self.server.got.append(request)
        if response := self.server.answer(request):
            response.send(self)

    def log_message(self, *_):
        pass
