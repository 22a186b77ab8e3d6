"""The sender's own orders, and the check of a draft against them."""

import re
import unicodedata
from collections import defaultdict
from decimal import Decimal
from email.utils import parseaddr

from tightrein.kit.tables import Column, Table

Order = dict[str, str]

_MOST = 5
_COLUMNS = {
    "id": Column("order id|order|order no|order number|id|订单号|订单编号|单号"),
    "email": Column("email|customer email|email address|mail|邮箱|电子邮箱|客户邮箱|买家邮箱", blank=True),
    "status": Column("status|order status|状态|订单状态", blank=True),
    "item": Column("item|items|product|商品|商品名称", optional=True, blank=True),
    "amount": Column("amount|total|price|金额|实付金额", "number", optional=True, blank=True),
    "date": Column("date|order date|ordered|日期|下单日期|下单时间", "date", optional=True, blank=True),
    "carrier": Column("carrier|快递|快递公司|物流公司", optional=True, blank=True),
    "tracking": Column("tracking|tracking number|tracking no|运单号|快递单号|物流单号", optional=True, blank=True),
}
_CODE = r"[a-z0-9]+(?:[-_][a-z0-9]+)*"
_FACT = (
    r"[a-z0-9._+-]{1,64}@[a-z0-9.-]*[a-z]"
    r"|(?:https?://|(?=[a-z0-9-][a-z0-9.-]{0,252}\.[a-z]{2}))[!#-'*-;=?-~]*[a-z0-9]"  # a bare domain becomes a link too
    r"|[a-z]+-?\d[a-z0-9]*|\d+(?:[.,]\d+)*[a-z]*"
)


class Orders:
    def __init__(self, table: Table | None) -> None:
        self._owned, self._ids, self.statuses = defaultdict[str, list[Order]](list), set[str](), set[str]()
        rows = table.rows(_COLUMNS) if table else []
        for row in sorted(rows, key=lambda row: str(row["date"] or "")):
            owner = parseaddr(row.pop("email"))[1].lower()
            self._owned[owner].append({key: str(value) for key, value in row.items() if value not in (None, "")})
            self._ids.add(_plain(row["id"]).lstrip("#"))
            self.statuses.add(_plain(row["status"]))

    def of(self, sender: str, text: str) -> list[Order] | None:
        """Those of the sender's that the text names, else their latest. None if it names another's."""
        own, codes = self._owned.get(sender.lower(), []), _codes(text)
        # A short id could as well be a quantity or a year.
        if any(len(code) > 4 for code in (codes & self._ids) - {_id(order) for order in own}):
            return None
        return [order for order in own if _id(order) in codes][-4 * _MOST :] or own[-_MOST:]


def faults(draft: str, orders: list[Order], statuses: list[str], notes: str) -> str:
    """What the draft states that neither the orders it speaks of nor the shop's notes bear out."""
    codes = _codes(draft)
    meant = [order for order in orders if _id(order) in codes] or orders
    known = _plain(" ".join(value for order in meant for value in order.values()))
    unknown = sorted(_facts(draft) - _facts(f"{known} {notes}"))
    true = {_plain(order.get("status", "")) for order in meant}
    # The longest first, since "not shipped" holds "shipped".
    named = "|".join(map(re.escape, sorted({*statuses, *true} - {""}, key=len, reverse=True)))
    wrong = sorted({*re.findall(rf"(?<![a-z])(?:{named})(?![a-z])", _plain(draft))} - true - {""})
    found = [f"{', '.join(unknown)}: not in the order or the notes."] * bool(unknown)
    return " ".join(found + [f"{', '.join(wrong)}: not the order's status."] * bool(wrong))


def _facts(text: str) -> set[str]:
    """Links, addresses, codes and numbers, with 59.90 as 59.9, 1,200 as 1200 and 3rd as 3."""
    found = set()
    for fact in re.findall(_FACT, _plain(text)):
        fact = re.sub(r"^(https?://)?(www\.)?", "", fact)
        number = re.fullmatch(r"(\d+(?:,\d{3})*(?:[.,]\d+)?)(?:st|nd|rd|th)?", fact)
        digits = number and re.sub(r",(?=\d{3})", "", number[1]).replace(",", ".")
        found.add(
            f"{Decimal(digits):f}".rstrip("0").rstrip(".") if digits and "." in digits else (digits or fact).lstrip("0")
        )
    return found - {""}


def _codes(text: str) -> set[str]:
    return set(re.findall(_CODE, _plain(text)))


def _id(order: Order) -> str:
    return _plain(order["id"]).lstrip("#")


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
