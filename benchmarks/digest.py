"""Times `tightrein run digest` on 50, 100 and 200 feeds of 50 items each, and takes its peak memory.

    pip install ".[digest]"
    python benchmarks/digest.py

The feeds and the model are served on loopback by this process. Half of the feeds are Chinese, every item is new, and
one in ten is a copy from another feed. Each size is run twice in one folder: the second run has seen every item.
It exits with 1 if an item takes over 1.25 times as long at the largest size as at the smallest, or a run takes 300 MB.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from race import hardware

ITEMS = 50


def feed(number):
    items = []
    for position in range(ITEMS):
        rng = random.Random(f"{number - 2 if position % 5 == 0 and number % 4 > 1 else number} {position}")
        if number % 2:
            words = ["".join(chr(0x4E00 + rng.randrange(3_000)) for _ in range(3)) for _ in range(110)]
        else:
            words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 9))) for _ in range(110)]
        items.append(
            f"<item><title>{' '.join(words[:8])}</title><link>https://example.com/{number}/{position}</link>"
            f"<pubDate>{formatdate(time.time() - position * 600)}</pubDate>"
            f"<description><![CDATA[<p>{' '.join(words[8:])}</p>]]></description></item>"
        )
    return f'<rss version="2.0"><channel><title>Feed {number}</title>{"".join(items)}</channel></rss>'.encode()


class Server(ThreadingHTTPServer):
    request_queue_size = 64


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(self.server.feeds.get(self.path, b"{}"))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": json.dumps({"numbers": [1, 2], "summary": "In short."})}
        usage = {"prompt_tokens": 500, "completion_tokens": 10}
        self.answer(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}).encode())

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def run(folder, expected):
    """Seconds, and peak megabytes."""
    env, start = {k: v for k, v in os.environ.items() if not k.startswith("TIGHTREIN_")}, time.perf_counter()
    command = [sys.executable, "-m", "tightrein", "run", "digest"]
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        said = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status or expected not in said or "could not" in said:
        sys.exit(said)
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--feeds", type=int, nargs="+", default=[50, 100, 200])
    sizes, server = sorted(parser.parse_args().feeds), Server(("127.0.0.1", 0), Handler)
    server.feeds, url = {f"/{n}": feed(n) for n in range(sizes[-1])}, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("| Feeds | Items | First run, s | ms an item | Peak MB | Second run, s | Peak MB |\n" + "|---" * 7 + "|")
    paces, peaks = [], []
    for size in sizes:
        model = {"name": "loopback", "base_url": f"{url}/v1", "price": {"input": 1, "output": 2}, "window": 100_000}
        keys = {"app": "digest", "model": model, "interests": "news", "folder": "out"}
        keys["feeds"], count = [f"{url}/{n}" for n in range(size)], size * ITEMS
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "digest.yaml").write_text("\n".join(f"{k}: {json.dumps(v)}" for k, v in keys.items()))
            first, peak = run(folder, f"Items: {count}. Seen before: 0.")
            second, again = run(folder, f"Seen before: {count}.")
        paces.append(first / count * 1000)
        peaks += [peak, again]
        print(f"| {size} | {count:,} | {first:.1f} | {paces[-1]:.2f} | {peak:.0f} | {second:.1f} | {again:.0f} |")
    print(f"\nHardware: {hardware()}.")
    sys.exit(paces[-1] > 1.25 * paces[0] or max(peaks) >= 300)


if __name__ == "__main__":
    main()
