"""A stand-in for a notes site, on loopback: a login cookie, a captcha, an upload, comments and a video note."""

import base64
import json
import threading
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SELECTORS = """
login_page: {url}/login
logged_out: "#login"
captcha: "#captcha"
publish_page: {url}/publish
first_click: ["#pictures"]
upload: "#file"
uploaded: .preview
title: "#title"
body: "#body"
publish: "#go"
published: "#done"
link: "#done a"
note_pages: {url}/note/
note: main
own_note: "#edit"
video: main video
likes: "#likes"
comment: .comment
comment_id: data-id
author: b
text: q
own: .own
reply: .reply
replying_to: "#to"
reply_box: "#box"
reply_send: "#send"
reply_shown: .answer
"""
_POST = """<script>
const $ = id => document.getElementById(id)
const post = (path, sent) => fetch(path, {method: "POST", body: JSON.stringify(sent)}).then(got => got.text())
  .then(html => document.body.insertAdjacentHTML("beforeend", html))
</script>"""
_FORM = """<button id=pictures>Pictures</button><div id=upload></div>
<input id=title maxlength=%d><div id=body contenteditable style="white-space: pre-wrap"></div><button id=go>Go</button>
<script>
$("pictures").onclick = () => {
  $("upload").innerHTML = "<input id=file type=file hidden>"
  $("file").onchange = () => {
    const reader = new FileReader()
    reader.onload = () => $("upload").insertAdjacentHTML("beforeend", `<img class=preview src="${reader.result}">`)
    reader.readAsDataURL($("file").files[0])
  }
}
const lines = () => [...$("body").childNodes].map(line => line.textContent).join("\\n")
$("go").onclick = () => post("/publish", {title: $("title").value, text: lines(),
  cover: document.querySelector(".preview").src.split(",")[1], automated: navigator.webdriver})
</script>"""
# One box serves comments and replies, as on many sites.
_BOX = """<p id=to>Comment to all</p><input id=box><button id=send>Send</button><script>
let under = null
for (const row of document.querySelectorAll(".comment")) row.querySelector(".reply").onclick = () => {
  if (%s) { under = row.dataset.id; $("to").textContent = "Reply to " + row.querySelector("b").textContent }
}
$("send").onclick = () => post(location.pathname, {under, text: $("box").value})
</script>"""
_CAPTCHA = "<div id=captcha>Drag the piece into place.</div>"


class NotesSite(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.replies, self.comments = [], [], []  # a comment is (id, author, text)
        self.captcha, self.needs_login, self.reply_works, self.longest_title, self.likes = False, False, True, 20, "3"
        self.on_post = lambda: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def page(self, path, cookie):
        if path == "/login":  # stands for a person who logs in and closes the window
            return "<script>document.cookie = 'session=ok; max-age=3600'; setTimeout(close, 300)</script>"
        if self.needs_login and "session=ok" not in cookie:
            return "<form id=login>Scan the code to log in.</form>"
        if self.captcha:
            return _CAPTCHA
        if path == "/publish":
            return _POST + _FORM % self.longest_title
        rows = "".join(
            f'<div class=comment data-id="{escape(id)}"><b>{escape(author)}</b>{"<i class=own></i>" * (author == "me")}'
            f"<q>{escape(text)}</q><button class=reply>Reply</button></div>"
            for id, author, text in self.comments
        )
        media = "<video></video>" if path == "/note/video" else "<img>"
        media += "<button id=edit>Edit</button>" * (path != "/note/theirs")
        return f"{_POST}<main>{media}<p id=likes>{self.likes}</p>{rows}</main>{_BOX % json.dumps(self.reply_works)}"

    def take(self, path, sent):
        if path == "/publish":
            self.posts.append(sent | {"cover": base64.b64decode(sent["cover"])})
            html = f"<p id=done>Published. <a href=/note/{len(self.posts)}>View</a></p>"
        else:
            self.replies.append((path, sent["under"], sent["text"]))
            html = f"<p class=answer>{escape(sent['text'])}</p>"
        self.on_post()
        return _CAPTCHA if self.captcha else html

    def handle_error(self, request, client_address):
        """Browsers are closed and killed in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer("<!doctype html><body>" + self.server.page(self.path, self.headers.get("Cookie", "")))

    def do_POST(self):
        self.answer(self.server.take(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def answer(self, html):
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(html.encode())

    def log_message(self, *_):
        pass
