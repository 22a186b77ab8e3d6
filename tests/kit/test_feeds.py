import asyncio
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tightrein.kit import feeds


def rss(*items, head='<?xml version="1.0"?>'):
    body = "".join(f"<item>{item}</item>" for item in items)
    return f'{head}<rss version="2.0"><channel><title>News</title>{body}</channel></rss>'


def test_recorded_feeds_give_the_titles_and_links_that_feed_rs_gives(shared_data):
    def title(of):
        return " ".join((of["title"] or {"content": ""})["content"].split())

    def link(of):
        return next((each["href"] for each in of["links"] if each["rel"] in (None, "alternate")), "")

    paths = sorted((shared_data / "feeds").glob("*.*"))
    assert len(paths) == 46
    for path in paths:
        expected = json.loads((path.parent / "expected" / f"{path.stem}.json").read_bytes())
        feed = feeds.parse(path.read_bytes())
        assert (feed.title, feed.problems) == (title(expected), []), path.name
        got = [(item.title, item.link) for item in feed.items]
        assert got == [(title(entry), link(entry)) for entry in expected["entries"]], path.name


def test_an_item_is_plain_text_with_a_whole_link_and_a_date():
    item = (
        "<title>A &amp; B\n\u202enow</title><link>../a b</link><pubDate>Mon, 02 Mar 2026 09:00:00 +0800</pubDate>"
        "<description><![CDATA[<style>p{}</style><p>It is <b>bold</b>, 1 &lt; 2.</p><p>Next</p>]]></description>"
    )
    (got,) = feeds.parse(rss(item).encode(), "https://me:pw@example.com/news/feed?token=t").items
    link = "https://example.com/a%20b"
    assert got == feeds.Item(link, "A & B now", link, "It is bold, 1 < 2. Next", datetime(2026, 3, 2, 1, tzinfo=UTC))


@pytest.mark.parametrize("link", ["javascript:alert(1)", "data:text/html,x", "ftp://example.com/a", "http://[", "/a"])
def test_a_link_that_is_not_http_is_dropped(link):
    for data in (rss(f"<title>A</title><link>{link}</link>"), json.dumps({"items": [{"title": "A", "url": link}]})):
        assert [(item.title, item.link) for item in feeds.parse(data.encode()).items] == [("A", "")]


def test_a_bad_item_or_a_cut_costs_one_item():
    items = [7, {"id": 1, "content_html": "<p>Hi</p>&#" + "9" * 5000, "date_published": "soon", "title": ["x"]}]
    feed = feeds.parse(json.dumps({"items": items}).encode())
    assert feed == feeds.Feed("", [feeds.Item("1", "", "", "Hi", None)], ["Item 1 has no title, text or link."])
    feed = feeds.parse(
        rss("<title>Whole</title>", "<title>Cut</title><link>http://example.com/a</link>")[:-35].encode()
    )
    assert [item.title for item in feed.items] == ["Whole"] and "cut short" in feed.problems[0]


@pytest.mark.parametrize(
    ("head", "encoding", "charset"),
    [('<?xml version="1.0" encoding="gbk"?>', "gbk", "iso-8859-1"), ("", "gbk", "gbk"), ("", "utf-8-sig", None)],
)
def test_the_encoding_comes_from_the_document_and_else_the_server(head, encoding, charset):
    assert feeds.parse(rss("<title>储能</title>", head=head).encode(encoding), charset=charset).items[0].title == "储能"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" ", "empty"),
        (b"<html><body>Sign in</body></html>", "a web page"),
        (b'{"items": [', "JSON cannot be read"),
        (b'{"error": 1}', "no list of items"),
        (b"feed.xml", "not an RSS"),  # and so not the file of that name
        pytest.param(b"x" * (feeds.LARGEST + 1), "over 10,000,000", id="large"),
    ],
)
def test_what_is_no_feed_is_refused_with_the_cause(data, cause):
    Path("feed.xml").write_text(rss("<title>A</title>"))
    with pytest.raises(feeds.FeedError, match=cause):
        feeds.parse(data)


def test_a_file_is_read_only_when_given_as_a_path():
    (path := Path("feed.xml").absolute()).write_text(rss("<title>A</title>"))
    assert asyncio.run(feeds.read(path)).title == "News"
    for source, cause in ((path.as_uri(), "http"), (Path("gone.xml"), "No such file")):
        with pytest.raises(feeds.FeedError, match=cause):
            asyncio.run(feeds.read(source))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk"])
def test_opml_gives_the_feeds_of_every_folder(encoding):
    text = (
        f'<?xml version="1.0" encoding="{encoding}"?>\r\n<opml><body><outline text="Folder">'
        '<outline text="储能" xmlUrl="https://example.com/?a=1&amp;b=2"/></outline></body></opml>'
    )
    assert feeds.opml(text.encode(encoding)) == [("https://example.com/?a=1&b=2", "储能")]
    with pytest.raises(feeds.FeedError, match="line 2"):
        feeds.opml(text.replace("&amp;", "&").encode(encoding))


@pytest.mark.parametrize(
    ("written", "date"),
    [
        *(
            (each, datetime(2026, 6, 4, tzinfo=UTC))
            for each in ("2026年6月4日", "2026/06/04 10:00", "2026.6.4", "20260604")
        ),
        *(
            (each, None)
            for each in ("1780531200", "2026年", "2026/13/40", "Mon, 01 Jan 0001 00:00:00 +0000", "1970-01-01")
        ),
    ],
)
def test_a_date_is_read_right_or_not_at_all(written, date):
    assert feeds.parse(rss(f"<title>A</title><pubDate>{written}</pubDate>").encode()).items[0].date == date
