"""A small web site on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from loopback import Raw


class Asked(NamedTuple):
    method: str
    path: str
    headers: object
    json: object


class Website(ThreadingHTTPServer):
    """`pages` maps a path to a `Raw`, or to a function from an `Asked` to one."""

    def __init__(self, pages):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.asked = pages, []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.asked.append(asked := Asked(self.command, self.path, self.headers, body and json.loads(body)))
        page = self.server.pages.get(self.path.partition("?")[0], Raw(404))
        page = page(asked) if callable(page) else page
        data = page.body if isinstance(page.body, bytes) else json.dumps(page.body).encode()
        self.send_response(page.status)
        for name, value in ({"Content-Length": len(data)} | page.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass
