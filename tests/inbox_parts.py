"""A shop's config, its model, and real mail servers on loopback."""

import contextlib
import grp
import imaplib
import json
import os
import pwd
import re
import shutil
import socket
import ssl
import subprocess
import tempfile
from email.message import EmailMessage
from pathlib import Path

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from served import until

import tightrein.apps.inbox

SAMPLE = Path(tightrein.apps.inbox.__file__).parent / "sample"
SHOP, BUYER, PASSWORD = "help@shop.example.com", "buyer1@example.com", 'my "hunter2'


def letter(text="Where is my order A1001?", *, subtype="plain", pdf=None, **headers):
    message = EmailMessage()
    for name, value in ({"From": BUYER, "To": SHOP, "Subject": "Question"} | headers).items():
        message[name.replace("_", "-")] = value
    message.set_content(text, subtype)
    if pdf:
        message.add_attachment(pdf, "application", "pdf", filename="invoice.pdf")
    return message.as_bytes()


def clerk(request):
    """A model that does well."""
    system, task = request["messages"][0]["content"], request["messages"][1]["content"]
    if system.startswith("Sort"):
        return json.dumps({"value": "complaint" if "unhappy" in task else "question"})
    [order] = json.loads(re.search(r"orders: (\[.*\])\n", task)[1])
    form = (
        "您好，订单 {id} {status}，快递单号是 {tracking}。" if "订单" in task else "Order {id} is {status}: {tracking}."
    )
    return json.dumps({"reply": form.format(**order), "answered": True})


def configure(server, **keys):
    model = {"name": "test-model", "base_url": server.url, "price": {"input": 1, "output": 2}, "window": 100_000}
    usual = {"app": "inbox", "address": SHOP, "model": model, "orders": {"path": str(SAMPLE / "orders.csv")}}
    usual |= {} if "imap" in keys else {"folder": "mail"}
    usual |= {} if "smtp" in keys else {"outbox": "outbox"}
    Path("mail").mkdir(exist_ok=True)
    Path("inbox.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in (usual | keys).items()))
    return tightrein.apps.inbox.make(tightrein.apps.inbox.Config.read("inbox.yaml"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


AUTHORITY = trustme.CA()
CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1")


def account(port, **more):
    AUTHORITY.cert_pem.write_to_path("ca.pem")
    return {"host": "127.0.0.1", "port": port, "ca_file": "ca.pem", "password": PASSWORD} | more


class Post:
    """An SMTP server that wants TLS and a login. `on_data` may give another answer, and `refuse` one to RCPT."""

    on_data = refuse = None

    def __init__(self, implicit):
        self.received, self.port = [], free_port()
        CERTIFICATE.configure_cert(tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        options = {"ssl_context": tls, "auth_require_tls": False} if implicit else {"tls_context": tls}
        self.controller = Controller(self, "127.0.0.1", self.port, authenticator=self.log_in, **options)
        self.account = account(self.port, tls="implicit" if implicit else "starttls")

    def log_in(self, server, session, envelope, mechanism, given):
        return AuthResult(success=(given.login, given.password) == (SHOP.encode(), PASSWORD.encode()), handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        envelope.rcpt_tos.append(address)
        return self.refuse or ("250 OK" if session.authenticated else "530 Log in first")

    async def handle_DATA(self, server, session, envelope):
        answer = (self.on_data and self.on_data(server)) or "250 OK"
        self.received += [envelope] * answer.startswith("250")
        return answer


@contextlib.contextmanager
def post_office(implicit=False):
    (post := Post(implicit)).controller.start()
    try:
        yield post
    finally:
        post.controller.stop()


_DOVECOT = """
base_dir = {home}/run
state_dir = {home}/state
log_path = {home}/log
listen = 127.0.0.1
protocols = imap
ssl = required
ssl_cert = <{home}/server.pem
ssl_key = <{home}/server.pem
mail_location = maildir:{home}/mail
first_valid_uid = 1
default_internal_user = {user}
default_internal_group = {group}
default_login_user = {user}
auth_failure_delay = 0
imap_id_log = *
passdb {{
  driver = passwd-file
  args = {home}/users
}}
userdb {{
  driver = static
  args = uid={user} gid={group} home={home}
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {plain}
  }}
  inet_listener imaps {{
    port = {port}
  }}
}}
"""


class Dovecot:
    def __init__(self, home):
        self.home, self.port, self.plain = home, free_port(), free_port()

    def client(self):
        AUTHORITY.configure_trust(tls := ssl.create_default_context())
        (imap := imaplib.IMAP4_SSL("127.0.0.1", self.port, ssl_context=tls)).login(SHOP, PASSWORD)
        return imap

    def deliver(self, *letters, mailbox="INBOX", flags=None, date=None):
        with self.client() as imap:
            imap.create(mailbox)
            assert all(imap.append(mailbox, flags, date, each)[0] == "OK" for each in letters)

    def log(self):
        return (self.home / "log").read_text() if (self.home / "log").exists() else ""

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def dovecot():
    if not (program := shutil.which("dovecot", path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("dovecot-imapd is not installed")
    user = pwd.getpwuid(os.getuid()) if os.getuid() else pwd.getpwnam("dovecot")  # it serves no mail as root
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path, and open to that user
        server = Dovecot(home := Path(folder))
        os.chown(home, user.pw_uid, user.pw_gid)
        CERTIFICATE.private_key_and_cert_chain_pem.write_to_path(home / "server.pem")
        (home / "users").write_text(f"{SHOP}:{{PLAIN}}{PASSWORD}\n")
        names = {"user": user.pw_name, "group": grp.getgrgid(user.pw_gid).gr_name}
        (home / "conf").write_text(_DOVECOT.format(**names, **vars(server)))
        with subprocess.Popen([program, "-F", "-c", home / "conf"]) as process:
            try:
                until(lambda: server.listens() or process.poll() is not None)
                assert process.poll() is None, server.log()
                yield server
            finally:
                process.terminate()
