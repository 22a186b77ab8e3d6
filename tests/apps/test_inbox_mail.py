import email
import email.policy

import pytest
from inbox_parts import BUYER, SHOP, letter

from tightrein.apps.inbox import Config, rules
from tightrein.apps.inbox.mail import MOST_BYTES, read
from tightrein.apps.inbox.orders import Orders, faults
from tightrein.apps.inbox.sending import compose
from tightrein.kit.tables import Table

CONFIG = Config(address=SHOP, name='茶店 "Tea"', own=["boss@shop.example.com"], folder="mail", outbox="outbox")

# Taken from the raw bytes with Perl's Encode and MIME modules. Subject, start and end of the body:
LETTERS = {
    "chinese": ("施氏食狮史", "石室诗士施氏", "试释是事。"),
    "english": ("English Pangrams", "The quick brown fox", "liquor jugs."),
    "finnish": ("Suomenkieliset pangrammit", "Albert osti fagotin ja töräyt", "roquefort-tacoja."),
    "icelandic": ("Íslenskt pangram", "Kæmi ný öxi", "sexý pæju."),
    "japanese": ("いろは歌", "色は匂えど", "舟繋けぬ。"),
    "korean": ("한국어 팬그램", "키스의 고유조건은", "필요치 않다."),
    "polish": ("Polskie pangramy", "Jeżu klątw", "pleśń z fugi."),
    "thai": ("แพนแกรมภาษาไทย", "เป็นมนุษย์", "ฌานสมาธิ"),
}
NAMES = {
    "mixed": {"inline-jpg-image-filename.jpg", "attached-pdf-filename.pdf", "attached-text-html-filename.html"},
    "related": {"inline-jpg-image-filename.jpg"},
    "signed": {"smime.p7s"},
}
# Subject, body and an attachment's name:
PDF = ("PDF with 🎉 Unicode", "Just attaching another", "broken.pdf")
OTHERS = {
    "attachment_content_location": ("testing", "the first part", "image/jpeg"),
    "attachment_message_rfc822": ("testing", "the first part", "ForwardedMessage.eml"),
    "attachment_message_rfc822_inline_image": ("test", "", "Testmail.eml"),  # its body is only a picture
    "attachment_nonascii_filename": ("testing", "the first part", "ciële.txt"),
    "attachment_only_email": ("JUST contains", "", "blah.gz"),
    **{f"attachment_pdf{end}": PDF for end in ("", "_lf", "_non_ascii", "_non_ascii_lf")},
    "attachment_with_base64_encoded_name": ("Fwd: Signed email", "should not include", "This is a test.pdf"),
    "attachment_with_encoded_name": ("Fwd: Signed email", "japanese charset", "01 Quien Te Dij"),
    "attachment_with_quoted_filename": ("Eelanalüüsi päring", "", "Eelanalüüsi päring.jpg"),
    "basic_email": ("Testing 123", "Plain email.", ""),
    "japanese": ("まみむめも", "かきくえこ", ""),
    "japanese_attachment": ("testing", "Life blog", "てすと.txt"),
    "japanese_attachment_long_name": ("まみむめも" * 10, "", "かきくけこかきくけこ"),
    "japanese_iso_2022": ("まみむめも", "すみません。", ""),
    "japanese_shift_jis": ("test", "テスト用のメール", ""),
    "ks_c_5601-1987": ("test", "스티해", ""),
    "raw_email_reply": ("Re: Test reply", "Message body", ""),
}


def test_all_49_real_mails_give_their_phrases(shared_data):
    files = sorted((shared_data / "mail").glob("*/*.eml"))
    assert len(files) == 49
    for file in files:
        mail, _ = read(file.read_bytes())
        if file.parent.name == "letters":
            language, _, form = file.stem.split("_")[:3]
            subject, first, last = LETTERS[language]
            assert mail.text.startswith(first) and mail.text.endswith(last) and mail.text.count(last) == 1, file
            assert NAMES.get(form, set()) <= {*mail.attachments} and bool(mail.attachments) == (form in NAMES), file
        else:
            subject, body, name = OTHERS[file.stem]
            assert body in mail.text and bool(body) == bool(mail.text), file
            assert name in "/".join(mail.attachments) and bool(name) == bool(mail.attachments), file
        assert subject in mail.subject and "=?" not in mail.subject, file
        # The PDFs are stubs with no text.
        stub = any(name.endswith(".pdf") for name in mail.attachments)
        assert (".pdf " in mail.problem) if stub else bool(mail.problem) != bool(mail.text), file


def raw(body, *headers):
    return b"\r\n".join([b"From: " + BUYER.encode(), *headers, b"", body])


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (raw("喆镕的订单".encode("gbk"), b"Content-Type: text/plain; charset=gb2312"), "喆镕的订单"),
        (letter("<style>p{}</style><p>订单&amp;<b>A1</b></p><script>x</script>", subtype="html"), "订单&A1"),
        (raw(b"SGVsbG8=", b"Bad name: x", b" y", b"Content-Transfer-Encoding : BASE64 "), "Hello"),
        (b"\xef\xbb\xbf\n" + letter("Hello"), "Hello"),
    ],
)
def test_mail_as_programs_really_write_it_is_read(data, text):
    mail, _ = read(data)
    assert (mail.text, mail.problem, mail.senders) == (text, "", [BUYER])


def test_a_character_split_between_two_encoded_words_is_joined():
    assert read(raw(b"x", b"Subject: =?GB2312?Q?=86?=", b" =?gb2312?Q?=B4?= ok"))[0].subject == "喆 ok"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (raw("订单".encode("gbk"), b"Content-Type: text/plain; charset=utf-8"), "not in utf-8"),
        (raw("où est-il".encode(), b"Content-Type: text/plain; charset=iso-8859-1"), "garbled"),
        (raw(b"+2AA-", b"Content-Type: text/plain; charset=utf-7"), "garbled"),
        (raw(b"x", b"Content-Type: text/plain; charset=klingon"), "unknown charset 'klingon'"),
        (raw(b"x", b"Content-Transfer-Encoding: rot13"), "transfer encoding"),
        (raw(b"SGVsb", b"Content-Transfer-Encoding: base64"), "base64"),
        (raw(b"--b\r\n\r\nPlease do not", b"Content-Type: multipart/mixed; boundary=b"), "cut short"),
        (raw(b"x", b"Content-Type: multipart/mixed; boundary=b"), "parts cannot be found"),
        (letter(pdf=b"%PDF-1.7 cut"), "invoice.pdf is damaged"),
        (letter("word " * 3_000), "over 12,000 characters"),
        (raw(b"x" * MOST_BYTES), "over 25 MB"),
        (b"", "no text"),
        (bytes(range(256)), "header is broken"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mail_that_cannot_be_read_names_the_cause(data, cause):
    assert cause in read(data)[0].problem


def test_a_second_delivery_has_the_same_key_and_another_mail_does_not():
    def key(data):
        return read(data)[0].key

    for headers in ({"Message_ID": "<1@example.com>"}, {"Date": "Mon, 04 Jan 2027 09:00:00 +0000"}):
        first = letter(**headers)
        assert key(b"Received: by mx2\r\n" + first.replace(b"\n", b"\r\n")) == key(first)
        assert key(letter("And A1002?", **headers)) != key(first) != key(letter(From="b@example.com", **headers))
    assert key(letter(Date="Tue, 05 Jan 2027 09:00:00 +0000")) != key(first)


@pytest.mark.parametrize(
    ("headers", "verdict"),
    [
        ("From: MAILER-DAEMON@example.com", "bounce"),
        ("Content-Type: multipart/report; boundary=b", "bounce"),
        ("Return-Path: <>", "automatic"),
        ("Auto-Submitted: auto-replied", "automatic"),
        ("Subject: 自动回复：你好", "automatic"),
        ("Subject: Automatic reply: Hello", "automatic"),
        ("From: no-reply@example.com", "automatic"),
        ("List-Id: <tea.example.com>", "list"),
        ("From: Boss <BOSS@shop.example.com>", "own"),
        (f"From: {SHOP}\nReply-To: {BUYER}\nAuto-Submitted: auto-generated", "reply_to"),
        ("Subject: Your automatic reply: was no help\nAuto-Submitted: no", ""),
        ("Reply-To: Me <BUYER1@example.com>", ""),
        pytest.param("Reply-To: " + "(" * 5_000, "reply_to", id="nested comments"),
        ("Reply-To: other@example.com", "reply_to"),
        (f"From: {BUYER}, other@example.com", "sender"),
        (f"From: {BUYER}\nFrom: other@example.com", "sender"),
        ("From: undisclosed", "sender"),
        ("Authentication-Results: mx; dmarc=pass\nAuthentication-Results: mx;\n DMARC=fail", "forged"),
        ("Authentication-Results: mx; spf=fail (; dmarc=pass)", "forged"),
        ("Authentication-Results: mx; spf=fail; dkim=pass; dmarc=pass", ""),
    ],
)
def test_the_rules(headers, verdict):
    mail, parsed = read((f"From: {BUYER}\n" * ("From" not in headers) + f"{headers}\n\nHello").encode())
    assert (rules.dropped(mail, parsed, CONFIG) or rules.doubt(mail, parsed)) == verdict


@pytest.mark.parametrize("name", [f'"{BUYER}"', "=?utf-8?Q?=3Cbuyer1=40example.com=3E=2C?=", "Buyer, Sample"])
def test_a_display_name_is_never_the_sender(name):
    assert read(f"From: {name} <other@example.com>\n\nHello".encode())[0].senders == ["other@example.com"]


def test_a_reply_keeps_long_ids_and_a_chinese_name():
    thread = ["<a@example.com>", f"<{'x' * 120}@example.com>"]
    data = compose(CONFIG, "id", BUYER, "Re: 订单" * 20, "您好\n.\nbye", thread)
    reply = email.message_from_bytes(data, policy=email.policy.default)
    assert data.isascii() and f"In-Reply-To: {thread[1]}\r\n".encode() in data
    assert (reply["References"].split(), reply["From"].addresses[0].display_name) == (thread, CONFIG.name)
    assert (reply["Subject"], reply.get_content().split()) == ("Re: 订单" * 20, ["您好", ".", "bye"])


def test_only_the_senders_own_orders_are_found(folder):
    rows = f"订单号;邮箱;状态;成本\nA1001;{BUYER.upper()};paid;9\nA1002;{BUYER};paid;9\n"
    rows += "B2001;b@example.com;paid;9\nB2002;;paid;9"
    (folder / "orders.csv").write_text(rows, "utf-8-sig")
    orders = Orders(Table(path="orders.csv"))
    assert orders.of(BUYER, "订单ａ1001呢") == [{"id": "A1001", "status": "paid"}]
    assert len(orders.of(BUYER, "my orders")) == 2 and orders.of("c@example.com", "my orders") == []
    assert orders.of(BUYER, "A1001 and B2001") is None


@pytest.mark.parametrize(
    ("draft", "fault"),
    [
        ("A1001 (¥1,200.5) was shipped on January 3rd, 2027 as TRK1. Returns take 30 days.", ""),
        ("订单A1001已于2027年1月3日寄出，单号TRK1。", ""),
        ("A1001 has the number TRK2.", "trk2"),
        ("A1001 cost 120.", "120"),
        ("A1001 was delivered.", "delivered"),
        ("A1009 was shipped.", "a1009"),
        ("Pay at https://pay.example.com/now.", "pay.example.com/now"),
        ("Pay at pay.example.com.", "pay.example.com"),
        ("See https://shop.example.com/help/, e.g. today.", ""),
        ("A1001 is not shipped.", "not shipped"),
        ("Write to thief@example.com.", "thief@example.com"),
    ],
)
def test_a_drafts_facts_are_checked_against_the_order_that_it_names(draft, fault):
    first = {"id": "A1001", "status": "shipped", "amount": "1200.50", "date": "2027-01-03", "tracking": "TRK1"}
    second = {"id": "A1002", "status": "delivered", "tracking": "TRK2"}
    statuses, notes = ["delivered", "shipped", "not shipped"], "30 days: www.shop.example.com/help"
    assert faults(draft, [first, second], statuses, notes).partition(": ")[0] == fault
