"""Time and peak memory of `tightrein run inbox` on 1,250, 2,500 and 5,000 mails, or on the counts given.

Of each ten mails six are drafted (one has a PDF), one is a complaint, one a second delivery, and two are dropped by
rule. Each sender has an order. The model is a server on loopback that answers at once.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from email.message import EmailMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/Contents 4 0 R/Resources<</Font<</F<</Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length 29>>stream
BT /F 12 Tf (Invoice) Tj ET
endstream endobj
"""
PDF += b"xref\n0 5\n0000000000 65535 f \n%s" % b"".join(
    b"%010d 00000 n \n" % PDF.index(b"%d 0 obj" % number) for number in range(1, 5)
) + b"trailer<</Size 5/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % len(PDF)


class Clerk(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        task = json.loads(body)["messages"][1]["content"]
        if orders := re.search(r"orders: \[(.*)\]\n", task):
            reply = "Thank you for your mail. Order {id} was {status}, and its tracking number is {tracking}."
            answer = {"reply": reply.format(**json.loads(orders[1])), "answered": True}
        else:
            answer = {"value": "complaint" if "unhappy" in task else "question"}
        choice = {"message": {"role": "assistant", "content": json.dumps(answer)}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 30}
        data = json.dumps({"choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def mail(number):
    number -= number % 10 == 9
    kind, message = number % 10, EmailMessage()
    message["From"], message["Subject"] = f"buyer{number}@example.com", f"Order A{number:06}"
    message["Message-ID"] = f"<{number}@example.com>"
    if kind < 2:
        message[("Auto-Submitted", "Precedence")[kind]] = ("auto-replied", "bulk")[kind]
    text = "I am unhappy. " * (kind == 2) + f"Where is order A{number:06}?\n" + "It is a present for a friend.\n" * 25
    message.set_content(text)
    message.add_alternative(f"<p>{text}</p>", "html")
    if kind == 3:
        message.add_attachment(PDF, "application", "pdf", filename="invoice.pdf")
    return message.as_bytes()


def measure(count, url):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "mail")).mkdir()
        for number in range(count):
            (folder / f"{number:06}.eml").write_bytes(mail(number))
        rows = (f"A{number:06},buyer{number}@example.com,shipped,TRK{number}\n" for number in range(count))
        Path(name, "orders.csv").write_text("id,email,status,tracking\n" + "".join(rows))
        Path(name, "inbox.yaml").write_text(
            "app: inbox\naddress: help@example.com\nfolder: mail\noutbox: outbox\norders: {path: orders.csv}\n"
            f"model: {{name: clerk, base_url: '{url}', window: 100000}}\nbudget: {{tokens: 100000000}}\n"
        )
        env = {key: value for key, value in os.environ.items() if not key.startswith("TIGHTREIN_")}
        command, began = [sys.executable, "-m", "tightrein", "run", "inbox"], time.perf_counter()
        with subprocess.Popen(command, cwd=name, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT) as process:
            said = process.stdout.read().decode()
            _, status, usage = os.wait4(process.pid, 0)
        seconds, tenth = time.perf_counter() - began, count // 10
        assert status == 0 and f"{6 * tenth} drafted, {tenth} for a person, {2 * tenth} dropped" in said, said[-500:]
        cpu, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"| {count:,} | {seconds:.1f} | {1000 * seconds / count:.1f} | {cpu:.1f} | {megabytes:.0f} |", flush=True)
        return megabytes


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Clerk) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print("| Mails | Seconds | ms a mail | CPU seconds | Peak MB |\n|---|---|---|---|---|")
        counts = [*map(int, sys.argv[1:])] or [1_250, 2_500, 5_000]
        peaks = [measure(count, f"http://127.0.0.1:{server.server_port}/v1") for count in counts]
    sys.exit("Over 300 MB." if max(peaks) >= 300 else 0)
