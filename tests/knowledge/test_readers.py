import codecs
import io
import os
import sys
import zipfile

import pytest

from tightrein import ConfigError, Knowledge, document

ENGLISH = "# Café\n\nThe crème brûlée costs £5 — it’s the chef’s favourite.\n"
CHINESE = "# 退款政策\n\n退款会在五个工作日内退回原支付账户。\n"


@pytest.fixture
def pdf(needs):
    """Writes a PDF with a page for each text. None makes a page that is only a picture, and bytes draw one."""
    pypdf, pillow = needs("pypdf"), needs("PIL.Image")
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def named(**entries):
        values = (NameObject(value) if isinstance(value, str) else value for value in entries.values())
        return DictionaryObject(zip((NameObject(f"/{key}") for key in entries), values, strict=True))

    def write(path, *pages, password=None):
        writer = pypdf.PdfWriter()
        for text in pages:
            if text is None:
                pillow.new("RGB", (60, 80), "grey").save(picture := io.BytesIO(), "PDF")
                writer.append(picture)
                continue
            page, content = writer.add_blank_page(600, 800), StreamObject()
            font = named(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
            page[NameObject("/Resources")] = named(Font=named(F=font))
            content.set_data(text if isinstance(text, bytes) else f"BT /F 12 Tf 50 700 Td ({text}) Tj ET".encode())
            page.replace_contents(content)
        if password is not None:
            writer.encrypt(password, "owner", algorithm="AES-256")
        writer.write(path)

    return write


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(text, encoding) for text in (ENGLISH, CHINESE) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")]
    + [(CHINESE, "gbk"), (ENGLISH, "cp1252")],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(folder, text, encoding, ending):
    (folder / "a.MD").write_bytes(text.replace("\n", ending).encode(encoding))
    assert document("a.MD") == text


def test_markdown_headings_are_those_that_a_renderer_shows(folder):
    text = "---\nauthor: Ada\n---\nSetup\n=====\n\n```sh\n# not a heading\n\ninstall otters\n```\n\n# Lonely\n"
    (folder / "a.md").write_text(text)
    knowledge = Knowledge("a.md")
    assert [(hit.heading, hit.text[:5]) for hit in knowledge.search("otters")] == [("Setup", "```sh")]
    assert knowledge.search("Ada")[0].heading == "" and knowledge.search("lonely")[0].text == "Lonely"


def test_html_keeps_its_structure_and_drops_what_is_not_shown(folder):
    (folder / "a.html").write_bytes(
        """<meta charset="gbk"><style>p {}</style><nav><ul><li>Home</ul></nav><script>let a = "<p>"</script>
        <h1>价格 <b>表</b></h1><p>Fish &amp;
        chips<br>daily<ul><li>one<li>two</ul>
        <table><tr><th>Item<th>Price<tr><td><p>Tea</p><td>3</table><pre>a\n  b</pre>end""".encode("gbk")
    )
    expected = "# 价格 表\n\nFish & chips\ndaily\n\n- one\n- two\n\n| Item | Price |\n| Tea | 3 |\n\na\n  b\n\nend"
    assert document("a.html") == expected
    assert Knowledge("a.html").search("tea")[0].heading == "价格 表"


def test_word_gives_headings_tables_and_tracked_changes_as_accepted(needs):
    docx = needs("docx")
    word = docx.Document()
    word.add_heading("Prices", 2)
    changes = "<w:del><w:r><w:delText>red</w:delText></w:r></w:del><w:ins><w:r><w:t>green</w:t></w:r></w:ins>"
    word.add_paragraph("Tea is ")._p.extend(docx.oxml.parse_xml(f"<w:p {docx.oxml.ns.nsdecls('w')}>{changes}</w:p>"))
    table = word.add_table(2, 2)
    for place, text in enumerate(["Item", "Price", "龙井\nloose", "30"]):
        table.cell(*divmod(place, 2)).text = text
    word.add_paragraph("After.")
    word.save("a.docx")
    assert document("a.docx") == "## Prices\n\nTea is green\n\n| Item | Price |\n| 龙井 loose | 30 |\n\nAfter."
    assert Knowledge("a.docx").search("龙井")[0].heading == "Prices"


def test_a_pdf_gives_pages_and_names_the_scanned_ones(pdf, caplog):
    pdf("a.pdf", "Otters swim.", None, "", "Eagles fly.", b"0 0 m 9 9 l S " * 200, password="")
    knowledge = Knowledge("a.pdf")
    assert [(hit.text, hit.page) for hit in knowledge.search("eagle")] == [("Eagles fly.", 4)]
    assert "a.pdf has scanned pages, whose pictures were not read: 2, 5." in caplog.text and "a.pdf" in knowledge.unread
    assert document("a.pdf").startswith("Otters swim.\n\nEagles fly.\n\n[This file has scanned pages")


def test_each_unreadable_file_is_named_with_its_cause_every_time(docs, pdf, caplog):
    pdf(docs / "scan.pdf", None, None)
    pdf(docs / "locked.pdf", "Otters", password="secret")
    with zipfile.ZipFile(docs / "bomb.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * (51 << 20))
    with open(docs / "huge.txt", "wb") as huge:
        huge.truncate(21 << 20)
    os.mkfifo(docs / "pipe.txt")
    written = {
        "cut.pdf": (b"%PDF-1.7\n1 0 obj", "is damaged"),
        "cut.docx": (b"PK\3\4", "is damaged"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(600), "is encrypted"),
        "sheet.xlsx": (b"PK", "not read (.xlsx)"),
        "binary.txt": (codecs.encode(bytes(range(256)) * 9, "zlib"), "is not text"),
        "stray.md": (CHINESE.encode() + b"\xff" + CHINESE.encode(), "Save it as UTF-8"),
        "empty.md": (b"", "holds no text"),
    }
    for name, (data, _) in written.items():
        (docs / name).write_bytes(data)
    causes = {name: cause for name, (_, cause) in written.items()} | {"scan.pdf": "is scanned", "huge.txt": "20 MB"}
    causes |= {"locked.pdf": "is encrypted", "bomb.docx": "over 50 MB", "pipe.txt": "not a regular file"}
    for _ in range(2):
        caplog.clear()
        knowledge = Knowledge("docs")
        assert knowledge.search("refund") and set(knowledge.unread) == {f"docs/{name}" for name in causes}
        for name, cause in causes.items():
            why = knowledge.unread[f"docs/{name}"]
            assert cause in why and caplog.messages.count(f"docs/{name} {why}") == 1
    assert "could not be read in full: 12" in knowledge("otters")
    for name, cause in (causes | {"absent.txt": "No such file"}).items():
        with pytest.raises(ConfigError) as raised:
            document(f"docs/{name}")
        assert str(raised.value).startswith(f"docs/{name} ") and cause in str(raised.value)
    (docs / "empty.md").write_text("Otters")
    assert knowledge.search("otters") and "docs/empty.md" not in knowledge.unread


def test_a_pdf_waits_for_the_extra(pdf, monkeypatch):
    pdf("a.pdf", "Otters swim.")
    os.utime("a.pdf", (1, 1))
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pypdf", None)
        assert 'needs the extra "documents"' in Knowledge("a.pdf").unread["a.pdf"]
    assert Knowledge("a.pdf").search("otter")


def test_bytes_are_read_under_a_name_with_no_file():
    assert document("~nobody/page.html", b"<p>Hello <b>there</b>, friend.</p>") == "Hello there, friend."
    with pytest.raises(ConfigError, match="kind that is not read"):
        document("a.exe", b"MZ")
