import base64
import threading
import time

import pytest
from loopback import Raw, calls, says
from receiver import Receiver
from served import serving, until
from standardwebhooks import Webhook

from tightrein import Agent, Cap, ConfigError, ask, each, step, tool, workflow
from tightrein.insight.prune import prune
from tightrein.service import notices, webhooks
from tightrein.service.settings import Settings
from tightrein.tools import robots

SECRET = "whsec_" + base64.b64encode(b"a fake secret for these tests...").decode()


@pytest.fixture(autouse=True)
def quick(monkeypatch, folder):
    monkeypatch.setenv("TIGHTREIN_WEBHOOK_SECRET", SECRET)
    monkeypatch.setattr(notices, "_SOONEST", 0.05)
    monkeypatch.setattr(notices, "_ALERT_POLL", 0.05)
    monkeypatch.setattr(notices, "_resting", {})


@tool(effect="write")
def refund(order: str) -> str:
    """Pay an order back."""
    return "paid"


@workflow
async def echo(text: str) -> str:
    return text


def submit(host, runnable, input, id, webhook=None, scope=None):
    host.call(host.submit(runnable._claim(input, id, None, scope, None, None), webhook))


def status(runnable, id, wanted, scope=None):
    return until(lambda: (run := runnable.get(id, scope=scope)).status == wanted and run)


def settled(runnable, id, scope=None):
    """Waits until the workers have nothing more planned for the run."""
    return until(lambda: (run := runnable.get(id, scope=scope))._row.due is None and not run._row.owner and run)


@pytest.mark.parametrize(
    "url", ["https://hooks.example.com", "HTTP://Hooks.Example.com:80/a?b=@c", "http://[::1]:9/", "https://lan:8443/x"]
)
def test_a_webhook_may_go_to_a_configured_host(url):
    webhooks.check(url, Settings(webhook_hosts=("hooks.example.com", "[::1]:9", "LAN:8443")))
    with pytest.raises(ConfigError, match="--webhook-host"):
        webhooks.check(url, Settings())


@pytest.mark.parametrize(
    "url",
    [
        *r"""https://hooks.example.com:8443/ http://hooks.example.com:443/ https://lan/ https://hooks.example.com:0/
        https://hooks.example.com.other.test/ https://xhooks.example.com/ https://hooks.example.com@other.test/
        https://other.test\@hooks.example.com/ https://me@hooks.example.com/ https://hooks.example.com\.other.test
        ftp://hooks.example.com/ //hooks.example.com/ https://other.test#hooks.example.com""".split(),  # noqa: SIM905
        *("https://hoo\u212as.example.com/", "https://hooks.example.com/\n", "https://hooks.example.com/a b", ""),
    ],
)
def test_a_webhook_goes_nowhere_else(url):
    with pytest.raises(ConfigError):
        webhooks.check(url, Settings(webhook_hosts=("hooks.example.com", "lan:8443")))


@pytest.mark.parametrize(
    ("settings", "secret", "said"),
    [
        ({"webhook_hosts": ("h",)}, "", "TIGHTREIN_WEBHOOK_SECRET"),
        ({"webhook_hosts": ("h",)}, "whsec_c2hvcnQ=", "24 bytes"),
        ({"webhook_hosts": ("https://h",)}, SECRET, "no scheme"),
        ({"notify": ("https://h/ok", "nosuch://x")}, "", "--notify number 2"),
        ({"public_url": "agents.example.com"}, "", "--public-url"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, secret, said, monkeypatch):
    monkeypatch.setenv("TIGHTREIN_WEBHOOK_SECRET", secret)
    notices.check(Settings())
    with pytest.raises(ConfigError, match=said):
        notices.check(Settings(**settings))


def test_a_park_and_an_end_are_each_posted_once_and_verify(serve, each_journal):
    agent = Agent(serve([calls("refund", order="A1"), says("已退款", usage=(10, 5))]).model(), tools=[refund])
    with Receiver() as hook, serving(agent, webhook_hosts=(hook.host,)) as host:
        submit(host, agent, "Refund A1", "t1", f"{hook.url}/in?k=1", scope="acme")
        until(lambda: hook.got)
        parked = settled(agent, "t1", "acme")
        assert host.call(notices.tell(host, parked)) is None
        parked.pending[0].approve()
        until(lambda: len(hook.got) > 1)
        run = settled(agent, "t1", "acme")
    first, second = (Webhook(SECRET).verify(got.body, got.headers) for got in hook.got)
    assert (first["status"], [(p["kind"], p["tool"]) for p in first["pending"]]) == (
        "waiting",
        [("approval", "refund")],
    )
    assert second.pop("cost") == {"amount": float(run.cost), "currency": "USD", "text": str(run.cost)}
    expected = {"id": "t1", "scope": "acme", "agent": "agent", "status": "done", "reason": None, "text": "已退款"}
    assert second == expected | {"truncated": False, "pending": []}
    assert len({got.headers["webhook-id"] for got in hook.got}) == 2 and hook.got[0].path == "/in?k=1"


def test_a_webhook_is_retried_across_a_restart_with_one_id_and_follows_no_redirect(each_journal):
    with Receiver() as other, Receiver(lambda _: Raw(307, headers={"Location": other.url})) as hook:
        with serving(echo, webhook_hosts=(hook.host, other.host)) as host:
            submit(host, echo, "hi", "t1", hook.url)
            until(lambda: len(hook.got) > 1)
            until(lambda: time.time() < echo.get("t1")._row.due < time.time() + 30)  # between two tries
        tries, hook.answer = len(hook.got), lambda _: Raw(204)
        with serving(echo, webhook_hosts=(hook.host,)):
            settled(echo, "t1")
    assert (len(hook.got), other.got) == (tries + 1, [])
    assert len({(got.headers["webhook-id"], got.body) for got in hook.got}) == 1


def test_a_host_that_is_no_longer_allowed_gets_nothing_and_the_webhook_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(notices, "_GIVE_UP", 0.2)
    with Receiver() as hook, serving(echo) as host:
        submit(host, echo, "hi", "t1", f"{hook.url}/FAKE0042")
        until(lambda: "is given up: ConfigError: Webhooks may not go" in caplog.text)
        settled(echo, "t1")
    assert hook.got == [] and "FAKE0042" not in caplog.text


def test_a_silent_receiver_holds_a_slot_once_and_not_for_each_run(monkeypatch):
    monkeypatch.setattr(robots, "_SECONDS", 0.5)
    monkeypatch.setattr(notices, "_SLOW", 0.3)
    over = threading.Event()
    with Receiver(lambda _: over.wait() and None) as dead, Receiver() as live:
        try:
            with serving(echo, slots=1, webhook_hosts=(dead.host, live.host)) as host:
                for n in range(6):
                    submit(host, echo, "hi", f"t{n}", dead.url)
                status(echo, "t5", "done")
                submit(host, echo, "hi", "last", live.url)
                until(lambda: live.got)
        finally:
            over.set()
    assert len(dead.got) == 1


def test_each_pending_is_told_once_to_each_channel_though_one_is_down(each_journal):
    @workflow
    async def payout(orders: list[str]) -> str:
        await each(refund, orders)
        return await ask("Why?\nhttp://example.com/fake")

    up, down = Receiver(), Receiver(lambda _: Raw(503))
    with up, down, serving(payout, notify=(up.url, down.url), public_url="https://desk.example.com/") as host:
        submit(host, payout, ["A1", "A2"], "t/1", scope="a&b")
        until(lambda: len(down.got) > 1)
        down.answer = lambda _: Raw(200)
        settled(payout, "t/1", "a&b").pending[0].approve()
        (left,) = settled(payout, "t/1", "a&b").pending
        told = len(down.got)
        left.approve()
        settled(payout, "t/1", "a&b")
    approvals, question = (got.json["text"].splitlines() for got in up.got)
    assert ("A1" in approvals[0], "A2" in approvals[1], len(down.got)) == (True, True, told + 1)
    link = "https://desk.example.com/#/runs/t%2F1?scope=a%26b"
    assert question == ["- Why? http://example.com/fake", "Run t/1 in scope a&b", link]


def test_an_approval_expires_and_its_run_goes_on_even_if_a_script_began_it(serve, each_journal):
    server = serve([calls("refund", order="A1"), says("Nobody agreed.")])
    agent = Agent(server.model(), tools=[refund])
    since = agent.run("Refund A1", id="t1").pending[0].since.timestamp()
    with serving(agent, expire=1.0):
        run = status(agent, "t1", "done")
    assert (run.calls[0].status, run.calls[0].decided_by) == ("rejected", "expiry") and "expired" in server.results()[0]
    assert run._record.ended.at >= since + 1


def test_an_expiry_that_is_set_later_reaches_runs_that_were_already_parked(serve, each_journal):
    agent = Agent(serve([calls("refund", order="A1"), says("Nobody agreed.")]).model(), tools=[refund])
    with serving(agent) as host:
        submit(host, agent, "Refund A1", "t1")
        settled(agent, "t1")
    with serving(agent, expire=0.001):
        assert status(agent, "t1", "done").calls[0].decided_by == "expiry"


def test_an_unknown_and_a_question_are_told_but_never_expire():
    @tool(effect="write", approve=False)
    def pay() -> str:
        """Pay."""
        raise OSError("the line went dead")

    @workflow
    async def work(what: str) -> str:
        return await (step(pay) if what == "unknown" else ask("Why?"))

    with Receiver() as chat, serving(work, expire=0.001, notify=(chat.url,)) as host:
        for kind in ("unknown", "question"):
            submit(host, work, kind, kind)
            assert [pending.kind for pending in settled(work, kind).pending] == [kind]
    assert len(chat.got) == 2


def test_a_caps_alert_outlasts_a_channel_that_is_down(serve, each_journal):
    Cap(daily="$1", alert=0.001).set()
    Agent(serve([says("Hi.", usage=(10, 1000))]).model()).run("Hello")
    with Receiver() as up, Receiver(lambda _: Raw(404)) as down, serving(echo, notify=(up.url, down.url)) as host:
        until(lambda: len(down.got) > 1)
        down.answer = lambda _: Raw(200)
        unsent = "SELECT 1 FROM notices WHERE due IS NOT NULL"
        until(lambda: not host.store.database.read(lambda db: db.execute(unsent).fetchall()))
    (alert,) = up.got
    assert "$1" in alert.json["text"] and down.got[-1].json == alert.json


def test_the_notices_of_pruned_runs_are_forgotten(each_journal):
    def kept():
        return host.store.database.read(lambda db: db.execute("SELECT count(*) FROM notices").fetchone()[0])

    with Receiver() as hook, serving(echo, webhook_hosts=(hook.host,)) as host:
        for scope in ("old", "new"):
            submit(host, echo, "hi", "t1", hook.url, scope)
            settled(echo, "t1", scope)
    prune(host.store, time.time() + 1, scope="old", resumable=False, dry_run=False)
    assert kept() == 2
    with serving(echo):
        until(lambda: kept() == 1)
