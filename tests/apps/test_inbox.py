import asyncio
import email
import json
import shlex
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from inbox_parts import BUYER, PASSWORD, SAMPLE, SHOP, account, clerk, configure, dovecot, letter, post_office
from loopback import Raw
from served import Process, serving, until
from terminal import at_a_terminal, cli

from tightrein import Budget, ConfigError, RunFailed
from tightrein.apps.inbox import Config, make
from tightrein.testing import ScriptedModel, check

PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/Contents 4 0 R/Resources<</Font<</F<</Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length 38>>stream
BT /F 12 Tf (Invoice for A1001) Tj ET
endstream endobj
trailer<</Root 1 0 R>>
startxref
0
%%EOF"""


@pytest.fixture(scope="module")
def imap():
    with dovecot() as server:
        yield server


def put(*letters):
    for each in letters:
        Path(f"mail/{len([*Path('mail').iterdir()]):03}.eml").write_bytes(each)


def numbered(count):
    return [letter(f"Where is A1001? ({number})") for number in range(count)]


def ids(run):
    return [line.strip() for line in run.text.splitlines() if line.startswith("  mail-")]


def counts(run):
    return {name: count for name, count in vars(run.output).items() if count and name != "text"}


def drafts(server):
    return sum("customer's orders:" in request["messages"][1]["content"] for request in server.requests)


def approve(desk, id):
    desk.get(id).pending[0].approve()
    return desk.resume(id)


def test_from_dovecot_to_smtp_under_serve_each_reply_goes_alone_and_the_mailbox_is_untouched(serve, imap):
    first = letter("See the invoice.", pdf=PDF, Message_ID="<2@example.com>", References="<1@example.com>")
    chinese = letter("请问订单 A1002 到哪了？", From="买家 <buyer2@example.com>", Subject="订单")
    imap.deliver(first, chinese, b"Received: again\n" + first, letter("I am unhappy."), letter(Precedence="bulk"))
    imap.deliver(letter("Answered by hand."), flags=r"\Answered")
    imap.deliver(letter("From long ago."), date='"01-Jan-2020 00:00:00 +0000"')
    with imap.client() as client:
        before = client.select(readonly=True), client.fetch("1:*", "(UID FLAGS)")
    with post_office() as post:
        inbox, desk = configure(model := serve(clerk), imap=account(imap.port), smtp=post.account)
        run = inbox.run("*")
        assert counts(run) == {"drafted": 2, "person": 1, "dropped": 1, "known": 1}
        assert any("Invoice for A1001" in str(request) for request in model.requests)
        assert not any("TRK38852" in str(request) for request in model.requests)
        english, chinese, complaint = ids(run)
        assert "It is a complaint" in desk.get(complaint).pending[0].arguments["question"]
        shown = desk.get(english).pending[0].arguments
        assert (shown["to"], shown["body"], post.received) == (BUYER, "Order A1001 is shipped: TRK40417.", [])
        assert approve(desk, english).status == "done" and desk.get(chinese).status == "waiting"
        [sent] = post.received
        reply = email.message_from_bytes(sent.content)
        assert (sent.mail_from, sent.rcpt_tos, reply.get_payload().strip()) == (SHOP, [BUYER], shown["body"])
        assert (reply["Subject"], reply["In-Reply-To"]) == ("Re: Question", "<2@example.com>")
        assert reply["References"].split() == ["<1@example.com>", "<2@example.com>"]
        assert "快递单号是 SF20931" in desk.get(chinese).pending[0].arguments["body"]
        with imap.client() as client:
            assert before == (client.select(readonly=True), client.fetch("1:*", "(UID FLAGS)"))

        imap.deliver(letter("And when will A1001 come?"))
        with serving(inbox, desk) as host:
            host.call(host.submit(inbox._claim("*", "later", None, None, None, None)))
            until(lambda: inbox.get("later").status == "done")
            later = inbox.get("later")
            assert counts(later) == {"drafted": 1}
            assert len(later.calls[1].arguments["places"]) == 1
            desk.get(*ids(later)).pending[0].approve()
            until(lambda: len(post.received) == 2)
    assert "name=tightrein" in imap.log()
    assert not any(b"hunter2" in file.read_bytes() for file in Path(".tightrein").iterdir())


def test_a_renumbered_mailbox_loses_no_mail_and_drafts_none_again(serve, imap):
    old, new = numbered(2)
    imap.deliver(old, mailbox="&W6JnDQ-")
    inbox, _ = configure(serve(clerk), imap=account(imap.plain, tls="starttls", mailbox="客服"))
    assert [counts(inbox.run("*")) for _ in range(2)] == [{"drafted": 1}, {}]
    with imap.client() as client:
        assert client.delete("&W6JnDQ-")[0] == "OK"
    imap.deliver(new, old, mailbox="&W6JnDQ-")
    assert counts(inbox.run("*")) == {"drafted": 1, "known": 1}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ca_file": None}, "CERTIFICATE_VERIFY"),
        ({"user": "nobody"}, "AUTHENTICATIONFAILED"),
        ({"mailbox": "x"}, "exist"),
    ],
)
def test_a_mailbox_that_cannot_be_opened_fails_the_run_with_the_cause(serve, imap, change, cause):
    keys = {key: value for key, value in (account(imap.port) | change).items() if value}
    with pytest.raises(RunFailed, match=cause) as caught:
        configure(serve(clerk), imap=keys)[0].run("*")
    assert PASSWORD not in str(caught.value)


def test_a_refusal_asks_again_and_a_cut_after_data_is_unknown(serve):
    with post_office(implicit=True) as post:
        inbox, desk = configure(serve(clerk), smtp=post.account)
        put(letter())
        [id] = ids(inbox.run("*"))
        post.refuse = "550 No such user"
        [again] = approve(desk, id).pending
        assert again.kind == "approval" and "No such user" in again.arguments["note"]
        post.refuse, post.on_data = None, lambda server: "451 Try later"
        [again] = approve(desk, id).pending
        assert again.kind == "approval" and "Try later" in again.arguments["note"]
        post.on_data = lambda server: server.transport.abort()
        assert [each.kind for each in approve(desk, id).pending] == ["unknown"]
        assert desk.resume(id).status == "waiting" and len(post.received) == 1


def test_an_smtp_server_that_is_not_trusted_gets_nothing(serve):
    with post_office() as post:
        del post.account["ca_file"]
        inbox, desk = configure(serve(clerk), smtp=post.account)
        put(letter())
        [again] = approve(desk, *ids(inbox.run("*"))).pending
        assert "CERTIFICATE_VERIFY" in again.arguments["note"] and not post.received


def test_killed_while_drafting_and_while_sending_it_answers_once(serve, folder):
    def script(request):
        if not killed.is_set():
            first.kill()
            killed.set()
        return clerk(request)

    killed = threading.Event()
    with post_office() as post:
        inbox, desk = configure(model := serve(script), smtp=post.account)
        put(letter())
        first = Process("run", "inbox", "--id", "first", log=folder / "log")
        assert killed.wait(40)
        [id] = ids(inbox.run("*"))
        desk.get(id).pending[0].approve()
        post.on_data = lambda server: sender.kill()
        sender = Process("resume", "inbox:inbox_mail", id, log=folder / "log")
        until(lambda: post.received)
        assert counts(inbox.resume("first")) == {"known": 1} and drafts(model) == 1
        [unknown] = desk.resume(id).pending
        unknown.resolve("It is in the server's log.")
        assert desk.resume(id).status == "done" and counts(inbox.run("*")) == {} and len(post.received) == 1


def test_two_runs_at_once_draft_each_mail_once(serve):
    async def both():
        return await asyncio.gather(inbox.arun("*"), inbox.arun("*"))

    inbox, _ = configure(model := serve(clerk))
    put(*numbered(12))
    assert sum(run.output.drafted for run in asyncio.run(both())) == drafts(model) == 12
    assert inbox.run("*").output.drafted == 0 and counts(inbox.run("*")) == {}


@pytest.mark.parametrize("mishap", ["failed", "cancelled", "stopped"])
def test_the_next_run_takes_up_what_one_left(serve, mishap):
    def script(request):
        if broken and "(5)" in str(request):
            if mishap == "failed":
                return Raw(400, {"error": {"message": "No."}})
            if mishap == "cancelled":
                inbox.cancel("first")
        return clerk(request)

    broken = True
    inbox, _ = configure(model := serve(script))
    put(*numbered(8))
    try:
        inbox.run("*", id="first", budget=Budget(tokens=3_500) if mishap == "stopped" else None)
    except RunFailed as failure:
        assert "7 drafted" in str(failure) and "1 left" in str(failure)
    assert inbox.get("first").status == mishap
    broken = False
    assert inbox.run("*").output.drafted and counts(inbox.run("*")) == {}
    waiting = json.loads(cli("runs", "--status", "waiting", "--json").stdout)
    assert [run["pending"][0]["tool"] for run in waiting] == ["send_reply"] * 8
    assert drafts(model) == 8 or mishap == "cancelled"  # a cancel drops the requests that are in flight


@pytest.mark.parametrize(
    ("sorts", "reply", "why"),
    [
        (["question", "other"], None, "not sure"),
        (["no idea", "none at all"], None, "not sure"),
        (["question"] * 2, {"reply": "A1001 has the number TRK99.", "answered": True}, "trk99"),
        (["question"] * 2, {"reply": "您好，您的订单已经寄出了。", "answered": True}, "language"),
        (["question"] * 2, {"reply": "Where is my order A1001?", "answered": True}, "only repeats"),
        (["question"] * 2, {"reply": "", "answered": False}, "needs more than"),
    ],
)
def test_doubt_and_wrong_drafts_go_to_a_person(serve, sorts, reply, why):
    inbox, desk = configure(serve([*sorts, *[json.dumps(reply)] * 2]))
    put(letter())
    [question] = desk.get(*ids(inbox.run("*"))).pending
    assert question.kind == "question" and why in str(question) and "Where is my order" in str(question)


def test_what_code_distrusts_reaches_a_person_and_their_chat_in_their_language_and_no_model(serve):
    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            told.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["title"])
            self.send_response(200)
            self.end_headers()

    told = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as chat:
        threading.Thread(target=chat.serve_forever, args=[0.01], daemon=True).start()
        inbox, _ = configure(model := serve(clerk), notes="七天退货。", notify=f"http://127.0.0.1:{chat.server_port}/")
        put(letter(Reply_To="b@example.com"), letter("Is A1003 mine?"), letter(pdf=b"no"))
        run = inbox.run("*")
        chat.shutdown()
    assert "转人工 3 封" in run.text and "invoice.pdf is damaged" in run.text and not model.requests
    assert {title.split(": ")[1] for title in told} == {
        "回复地址与发件人不一致",
        "提到了不属于发件人的订单",
        "无法读取",
    }


def test_a_rejected_draft_is_not_sent_and_stays_before_a_person(serve):
    inbox, desk = configure(serve(clerk))
    put(letter())
    desk.get(id := ids(inbox.run("*"))[0]).pending[0].reject("Too short.")
    assert "was rejected" in desk.resume(id).text and not Path("outbox").exists()


def test_a_subject_cannot_add_a_header(serve):
    inbox, desk = configure(serve(clerk))
    nested = "=?utf-8?Q?=3D=3Futf-8=3FQ=3Fa=3D0ABcc:_b@example.com=3F=3D=0ACc:_b@example.com?="
    put(f"From: {BUYER}\nSubject: {nested}\n\nWhere is A1001?".encode())
    approve(desk, id := ids(inbox.run("*"))[0])
    assert not {"Bcc", "Cc"} & {*email.message_from_bytes(Path(f"outbox/{id}.eml").read_bytes())}


def test_the_sample_and_its_printed_commands_work(serve):
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    with open("inbox.yaml", "a") as file:
        file.write(f"model: {{name: test-model, base_url: '{serve(clerk).url}'}}\n")
    done = cli("run", "inbox", "--db", "my shop.db", "--scope", "tea")
    assert "2 drafted, 2 for a person, 1 dropped" in done.stdout and "5/5" in done.stderr, done.stderr
    line = next(line for line in done.stderr.splitlines() if " approve " in line)
    assert [cli(*shlex.split(command)[3:]).returncode for command in line.split("&&")] == [0, 0]
    assert b"To: buyer" in next(Path("outbox").iterdir()).read_bytes()


def test_a_terminal_asks_about_each_draft(serve):
    configure(serve(clerk))
    put(*numbered(3))
    dialogue = [("Approve?", "\n"), ("Approve?", "y\n"), ("Approve?", "n\n"), ("Reason", "\n"), ("Answer,", "ok\n")]
    code, screen = at_a_terminal(["run", "inbox"], dialogue)
    assert (code, screen.count("To continue"), len([*Path("outbox").iterdir()])) == (0, 1, 1), screen


def test_a_missing_library_names_the_extra(serve, monkeypatch):
    for name in ("apprise", "pypdf", "python_calamine"):
        monkeypatch.setitem(sys.modules, name, None)
    extra, model = 'extra "inbox": pip install ".[inbox]"', serve(clerk)
    with pytest.raises(ConfigError) as channel:
        configure(model, notify="json://127.0.0.1")
    inbox, _ = configure(model)
    put(letter(pdf=PDF))
    assert extra in str(channel.value) and extra in inbox.run("*").text
    put(letter())
    Path("orders.xlsx").write_bytes(b"PK\3\4")
    with pytest.raises(RunFailed) as table:
        configure(model, orders={"path": "orders.xlsx"})[0].run("*")
    assert extra in str(table.value)


def test_the_cases_tell_a_good_model_from_a_bad_one():
    def app(script):
        return make(Config.read(SAMPLE / "inbox.yaml").model_copy(update={"model": ScriptedModel(script)}))[0]

    def bad(request):
        return "question" if "Sort" in str(request) else '{"reply": "It is on its way.", "answered": true}'

    check(app(clerk), SAMPLE / "cases.yaml")
    with pytest.raises(AssertionError, match="3 failed"):
        check(app(bad), SAMPLE / "cases.yaml")
    assert not Path("outbox").exists()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"smtp": {"host": "smtp.example.com", "tls": "none"}}, "only for localhost"),
        ({"smtp": {"host": "smtp.example.com"}, "outbox": "out"}, "one of outbox"),
        ({"address": "Shop <help@example.com>"}, "bare address"),
    ],
)
def test_a_config_that_is_unsafe_or_unclear_is_refused(serve, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        configure(serve([]), **keys)
