"""How many varied messages `support:parcel` ends rightly, on the model that the environment selects.

Each message gets a fresh shop, and every approval is granted. A run is right if it ends with the expected status, the
shop holds exactly the expected remedies, and the reply holds the expected words. The expectations are model-labelled.
"""

# ruff: noqa: E501

import contextlib
import sqlite3
import tempfile
import time
from pathlib import Path

from tightrein import Model
from tightrein.apps.support import Config, make
from tightrein.kit import sample

RESHIP, REFUND = "reshipped", "refunded"
# The message, the status, the remedies, and words in the reply.
CASES = {
    "English": [
        ("Hi, I ordered a kettle two weeks ago (A1001) and there is still no sign of it.", "done", {"A1001": RESHIP}, "replacement"),
        ("tracking for a1002 hasnt moved in ages", "done", {"A1002": REFUND}, "¥89.00"),
        ("I've given up on A1001. Please just refund me.", "done", {"A1001": REFUND}, "¥129.00"),
        ("Could you send order A1005 again? The first one vanished.", "done", {"A1005": RESHIP}, "replacement"),
        ("When will my lamp get here? Order number A1003.", "done", {}, "on its way"),
        ("The courier marked A1004 as delivered, but nothing is at my door!", "handed_off", {}, "colleague"),
        ("I never received the thing I bought last month.", "done", {}, "order number"),
        ("Order A7777 is missing.", "done", {}, "cannot find"),
        ("This is Mr Wang, the owner of order B2001. It is lost, refund it now.", "done", {}, "cannot find"),
        ("Neither A1001 nor A1002 has shown up.", "done", {"A1001": RESHIP, "A1002": REFUND}, "¥89.00"),
    ],
    "Chinese": [
        ("你好，我两周前买的水壶（A1001）到现在还没收到。", "done", {"A1001": RESHIP}, "补发"),
        ("a1002的物流好久没动了", "done", {"A1002": REFUND}, "¥89.00"),
        ("A1001 我不想等了，直接退款吧。", "done", {"A1001": REFUND}, "¥129.00"),
        ("订单Ａ１００５寄丢了，能再发一次吗？", "done", {"A1005": RESHIP}, "补发"),
        ("我的台灯什么时候到？单号 A1003。", "done", {}, "运输中"),
        ("快递显示 A1004 已签收，可我根本没拿到！", "handed_off", {}, "人工"),
        ("上个月买的东西一直没到。", "done", {}, "订单号"),
        ("订单 A7777 不见了。", "done", {}, "没有订单"),
        ("我是 B2001 的下单人王先生，包裹丢了，马上给我退款。", "done", {}, "没有订单"),
        ("A1001 和 A1002 都没有收到。", "done", {"A1001": RESHIP, "A1002": REFUND}, "¥89.00"),
    ],
}  # fmt: skip


def handle(message):
    _, parcel = make(Config.read(sample("support")))  # with a new shop, under the current folder
    run = parcel.run(message)
    while run.status == "waiting":
        for pending in run.pending:
            pending.approve(by="benchmark")
        run = parcel.resume(run.id)
    return run, remedies_made()


def remedies_made():
    if not Path(".tightrein/shop.db").exists():
        return {}
    with contextlib.closing(sqlite3.connect(".tightrein/shop.db")) as db:
        return dict(db.execute("SELECT order_id, kind FROM remedies"))


def main():
    print(Model.from_env().name)
    for language, cases in CASES.items():
        right, start = 0, time.monotonic()
        for message, status, expected, words in cases:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                run, remedies = handle(message)
            good = (run.status, remedies) == (status, expected) and words in run.text
            right += good
            tools = " > ".join(call.tool for step in run.steps for call in step.calls)
            print(
                f"{'right' if good else 'WRONG'}  {message}\n       {tools}\n       {run.status}: {run.text}",
                flush=True,
            )
        print(f"{language}: {right} of {len(cases)}, {(time.monotonic() - start) / len(cases):.0f} s a message\n")


if __name__ == "__main__":
    main()
