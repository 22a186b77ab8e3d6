"""Every request here is for a loopback server of the test's own. Other addresses are only checked as strings."""

import asyncio
import gzip
import threading
import tracemalloc

import pytest
from loopback import Raw
from website import Website

from tightrein.kit import web


def fetch(url, **options):
    return asyncio.run(web.fetch(url, **options))


def to(url):
    return Raw(302, headers={"Location": url})


@pytest.fixture
def site():
    with Website({"/": Raw(200, "水".encode("gbk"), {"Content-Type": "text/html; charset=GBK"})}) as server:
        yield server


@pytest.fixture
def other():
    with Website({"/": Raw(200, b"inside")}) as server:
        yield server


def test_only_addresses_of_the_open_internet_are_public():
    refused = """127.0.0.1 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 0.0.0.0 224.0.0.1 192.0.0.192
        255.255.255.255 198.18.0.1 :: ::1 fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::ffff:100.64.0.1
        ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1 2130706433 0x7f.1 0177.0.0.1 localhost"""
    assert [each for each in refused.split() if web.is_public(each)] == []
    assert all(map(web.is_public, ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "user@127.0.0.1"])
def test_a_private_address_is_refused_even_with_a_proxy_set(site, other, monkeypatch, host):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, other.url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(web.WebError, match="private address"):
        fetch(f"http://{host}:{site.server_port}/")
    assert site.asked == other.asked == []


@pytest.mark.parametrize("host", ["2130706433", "127.1"])
def test_so_is_an_old_spelling_of_one(site, host):
    with pytest.raises(web.WebError, match="refused"):
        fetch(f"http://{host}:{site.server_port}/")
    assert site.asked == []


def test_an_allowed_host_cannot_redirect_to_another_private_one(site, other):
    site.pages["/go"] = to(other.url)
    with pytest.raises(web.WebError, match=f"{other.host} is a private address"):
        fetch(f"{site.url}/go", allow=[site.host])
    assert other.asked == []
    assert fetch(f"{site.url}/go", allow=[site.host, other.host]).data == b"inside"


def test_credentials_follow_a_redirect_only_on_their_own_host(site, other):
    site.pages |= {"/a": to(f"{site.url}/b"), "/b": to(other.url), "/c": to("/")}
    fetch(f"http://me:pw@{site.host}/a", private=True, headers={"X-Key": "k", "Accept": "text/xml"})
    seen = [[each.headers[name] for name in ("Authorization", "X-Key", "Accept")] for each in site.asked + other.asked]
    assert seen == [["Basic bWU6cHc=", "k", "text/xml"]] * 2 + [[None, None, "text/xml"]]
    assert fetch(f"http://me:pw@{site.host}/c", private=True) == (f"{site.url}/", b"\xcb\xae", "text/html", "GBK")


def test_json_is_posted_and_never_redirected(site, other):
    site.pages |= {"/echo": lambda asked: Raw(200, [asked.method, asked.json]), "/go": to(other.url)}
    assert fetch(f"{site.url}/echo", private=True, json={"q": 1}).data == b'["POST", {"q": 1}]'
    with pytest.raises(web.WebError, match="HTTP 302"):
        fetch(f"{site.url}/go", private=True, json={"q": 1})


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (Raw(403), "HTTP 403"),
        (to("/s3cret"), "redirected more than 5"),
        (to("file:///s3cret"), "http:// or https://"),
        (to("http://[s3cret"), "not valid"),
        (Raw(200, b"cut", {"Content-Length": 9}), "broken answer"),
        (Raw(200, b"plain", {"Content-Encoding": "gzip"}), "broken answer"),
    ],
)
def test_an_error_names_the_cause_and_no_secret(site, page, cause):
    site.pages["/s3cret"] = page
    with pytest.raises(web.WebError, match=cause) as caught:
        fetch(f"http://me:s3cret@{site.host}/s3cret?k=s3cret", private=True)
    assert "s3cret" not in str(caught.value) and caught.value.__context__ is None


def test_a_silent_server_times_out(site):
    over = threading.Event()
    site.pages["/"] = lambda _: over.wait()
    with pytest.raises(web.WebError, match=r"within 0\.05 s"):
        fetch(site.url, private=True, timeout=0.05)
    over.set()


def test_a_compressed_body_is_not_unpacked_past_the_limit(site):
    site.pages["/"] = Raw(200, gzip.compress(bytes(60_000_000)), {"Content-Encoding": "gzip"})
    tracemalloc.start()
    with pytest.raises(web.WebError, match="limit of 100,000 bytes"):
        fetch(site.url, private=True, limit=100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000
