import base64
import contextlib
import email.policy
import hashlib
import hmac
import io
import logging
import re
import socket
import ssl
import sys
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from loopback import Raw
from receiver import Receiver

from tightrein import Channel, ConfigError, ToolError

KEY, SECRET = "FAKE0042ROBOTKEY0042", "SECfake0042signing"
FEISHU, DINGTALK = f"/open-apis/bot/v2/hook/{KEY}", f"/robot/send?access_token={KEY}"
WECOM, SLACK = f"/cgi-bin/webhook/send?key={KEY}", f"/services/T01/B01/{KEY}"
LOUD = '<at user_id="all">x</at> <!channel> <@U1> @all 请@所有人 [pay](http://example.com) li@example.com'


def signed(key, message):
    return base64.b64encode(hmac.new(key.encode(), message.encode(), hashlib.sha256).digest()).decode()


def robot(request):
    """Answers as each service is documented to: all but Slack refuse under status 200."""
    path, query, sent = urlsplit(request.path).path, dict(parse_qsl(urlsplit(request.path).query)), request.json
    assert request.headers["Content-Type"].startswith("application/json")
    if path == SLACK:
        return Raw(200, b"ok") if sent["text"] else Raw(400, b"no_text")
    if path == FEISHU:
        assert sent["msg_type"] == "text" and len(request.body) < 20_000
        stamp = sent.get("timestamp", "0")
        good = abs(int(stamp) - time.time()) < 3600 and sent["sign"] == signed(f"{stamp}\n{SECRET}", "")
        return Raw(200, {"code": 0, "msg": "success"} if good else {"code": 19021, "msg": "sign match fail"})
    assert sent.keys() == {"msgtype", "text"} and sent["text"].keys() == {"content"}
    if path == "/robot/send":
        stamp = query.get("timestamp", "0")
        good = abs(int(stamp) / 1000 - time.time()) < 3600 and query["sign"] == signed(SECRET, f"{stamp}\n{SECRET}")
        return Raw(200, {"errcode": 0 if good and query["access_token"] == KEY else 310000, "errmsg": "sign"})
    good = query["key"] == KEY and len(sent["text"]["content"].encode()) <= 2048
    return Raw(200, {"errcode": 0 if good else 93000, "errmsg": f"invalid webhook url, key {query['key']}"})


def text_of(request):
    sent = request.json
    return sent["content"]["text"] if "content" in sent else sent["text"]["content"]


@pytest.fixture
def closed_port():
    """It is ours, and nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize("path", [f"{FEISHU}#secret={SECRET}", f"{DINGTALK}#secret={SECRET}", WECOM])
def test_a_robot_gets_signed_text_with_no_mention_or_markup(path):
    with Receiver(robot) as server:
        Channel(server.url + path).send("退款\r\n<b>", LOUD, html="<p>only for mail</p>")
    text = text_of(*server.got)
    assert not re.search(r"<|@all|@所有人|\]\(", text) and "li@example.com" in text
    assert text.replace("\u200b", "").replace("＜", "<") == f"退款 <b>\n{LOUD}"


def test_slack_gets_escaped_text():
    with Receiver(robot) as server:
        Channel(server.url + SLACK).send("A & B", "<!channel> *now*")
    assert server.got[0].json == {"text": "A &amp; B\n&lt;!channel&gt; *now*", "mrkdwn": False, "unfurl_links": False}


@pytest.mark.parametrize(("path", "code"), [(FEISHU, 19021), (f"{DINGTALK}#secret=old", 310000), (f"{WECOM}x", 93000)])
def test_a_refusal_under_status_200_is_not_a_success(path, code):
    with Receiver(robot) as server, pytest.raises(ToolError, match=f"refused the message: '{code}") as caught:
        Channel(server.url + path).send("Hi", "there")
    assert KEY not in str(caught.value)


def test_a_long_message_goes_in_parts_and_one_that_breaks_off_is_not_called_unsent():
    text = "\n".join(f"第 {n} 条：" + "新闻" * 40 for n in range(30)) + "长" * 2000
    with Receiver(robot) as server:
        Channel(server.url + WECOM).send("", text)
        assert "".join(map(text_of, server.got)) == text and text_of(server.got[0]).endswith("\n")
        replies = iter([0, 45009])
        server.answer = lambda _: Raw(200, {"errcode": next(replies)})
        with pytest.raises(ConnectionError, match="Only the first 1"):
            Channel(server.url + WECOM).send("", text)


@pytest.mark.parametrize(("text", "parts"), [("新" * 682, 1), ("新" * 683, 2), ("<" * 683, 2)])
def test_what_fits_goes_in_one_part(text, parts):
    with Receiver(robot) as server:
        (channel := Channel(server.url + WECOM)).send("T", text)
    assert (len(server.got), channel.fits("T", text)) == (parts, parts == 1)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Raw(404), ToolError),
        (Raw(307, headers={"Location": "/elsewhere"}), ToolError),
        (Raw(502), ConnectionError),
        (Raw(200, b"<html>Sign in</html>"), ConnectionError),
        (None, ConnectionError),
    ],
)
def test_unsent_is_told_from_not_known(reply, error):
    with Receiver(lambda _: reply) as server, pytest.raises(error) as caught:
        Channel(server.url + WECOM).send("Hi", "there")
    assert len(server.got) == 1 and KEY not in str(caught.value)


def test_a_server_that_is_down_was_sent_nothing(closed_port):
    with pytest.raises(ToolError, match="cannot be reached"):
        Channel(f"http://127.0.0.1:{closed_port}{WECOM}").send("Hi", "there")


def test_json_goes_as_it_is():
    with Receiver() as server:
        Channel(f"{server.url}/hook").send("Hi", LOUD)
        Channel(f"json://{server.host}/hook").send("Hi", LOUD)
    assert server.got[0].json == {"title": "Hi", "text": LOUD} and server.got[1].json["message"] == LOUD


def test_an_apprise_failure_shows_no_secret(closed_port, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(logged := io.StringIO())])
    channel = Channel(f"json://me:{SECRET}@127.0.0.1:{closed_port}/{KEY}")
    with pytest.raises(ConnectionError, match=r"did not confirm.*Connection error") as caught:
        channel.send("Hi", "there")
    assert not re.search(f"{KEY}|{SECRET}", f"{caught.value} {channel!r} {logged.getvalue()}")


@contextlib.contextmanager
def mailbox(**options):
    """Yields its URL and its mails. A recipient named unknown, spam, early or late is where it goes wrong."""
    mails, listener, tls = [], socket.create_server(("127.0.0.1", 0)), options.get("ssl_context")

    class Box:
        async def handle_RCPT(self, server, session, envelope, address, _):
            if address.startswith("early"):
                server.transport.abort()
            if address.startswith("unknown"):
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            if "spam@example.com" in envelope.rcpt_tos:
                return "554 Spam"
            mails.append(mail := email.message_from_bytes(envelope.content, policy=email.policy.default))
            mail.recipients = envelope.rcpt_tos
            if "late@example.com" in envelope.rcpt_tos:
                server.transport.abort()
            return "250 OK"

    class Server(Controller):
        def _create_server(self):
            return self.loop.create_server(self._factory_invoker, sock=listener, ssl=tls)

    (server := Server(Box(), "127.0.0.1", listener.getsockname()[1], server_hostname="localhost", **options)).start()
    try:
        yield f"mailto://127.0.0.1:{server.port}?from=bot@example.com&to=lead@example.com", mails
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("to", "error", "why", "arrived"),
    [
        ("unknown", ToolError, "550", 0),
        ("spam", ToolError, "554", 0),
        ("early", ToolError, "Disconnected", 0),
        ("late", ConnectionError, "Disconnected", 1),
        ("unknown@example.com,spam@example.com,lead", ConnectionError, "550", 1),
        ("lead@example.com&cc=unknown", ConnectionError, "550", 1),
    ],
)
def test_mail_that_was_not_taken_is_told_from_mail_that_may_have_been(to, error, why, arrived):
    with mailbox() as (url, mails), pytest.raises(error, match=why):
        Channel(url.replace("lead", to)).send("Hi", "there")
    assert len(mails) == arrived


@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize(("mode", "option"), [("starttls", "tls_context"), ("ssl", "ssl_context")])
def test_mail_needs_a_trusted_certificate_and_the_right_password(mode, option, monkeypatch):
    def login(server, session, envelope, mechanism, given):
        return AuthResult(success=given.password == SECRET.encode(), handled=False)

    def send(password):
        Channel(f"{url.replace('mailto', 'mailtos')}&mode={mode}&user=bot&pass={password}").send("Hi", "there")

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with mailbox(authenticator=login, auth_require_tls=False, **{option: tls}) as (url, mails):
        with pytest.raises(ToolError, match="SSLCertVerificationError"):
            send(SECRET)
        authority.cert_pem.write_to_path("ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        with pytest.raises(ToolError, match="535") as caught:
            send(KEY)
        send(SECRET)
    assert len(mails) == 1 and KEY not in str(caught.value)


def test_mail_is_plain_unless_html_is_given_and_takes_no_header_from_a_title():
    with mailbox() as (url, mails):
        Channel(url).send("Refund\r\nBcc: x@example.com =?utf-8?q?=0A?=", "<b>退款</b>")
        Channel(url).send("日报", "News", html="<h1>News</h1>")
    plain, rich = mails
    assert (plain.recipients, plain["Bcc"], "\n" in plain["Subject"]) == (["lead@example.com"], None, False)
    assert (plain.get_content_type(), plain.get_content().strip()) == ("text/plain", "<b>退款</b>")
    assert (rich["Subject"], rich.get_body(["html"]).get_content().strip()) == ("日报", "<h1>News</h1>")


@pytest.mark.parametrize(
    "url",
    [KEY, f"nosuch://{KEY}", f"feishu://{KEY}", f"https:///{KEY}", f"http://h:x/{KEY}", f"https://h{WECOM}#secret=s"],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError) as caught:
        Channel(url)
    assert KEY not in str(caught.value)


def test_only_apprise_urls_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert Channel(f"https://chat.example.com{WECOM}").name == "WeCom at chat.example.com"
    with pytest.raises(ConfigError, match='extra "notify"'):
        Channel("mailtos://me:pw@example.com")
