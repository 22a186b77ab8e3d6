"""What the customer is told about an order. Code writes it from the shop's records, so it cannot be invented."""

import re
import unicodedata
from collections.abc import Sequence

from .shop import Order

_ORDER_ID = re.compile(r"(?<![A-Z0-9])([A-Z])-?(\d{4,})(?![A-Z0-9])")
_SENTENCES = {
    "just refunded": ("We have refunded {price} for order {id}.", "订单 {id} 已退款 {price}。"),
    "just reshipped": (
        "We are sending a replacement for order {id}, free of charge.",
        "订单 {id} 已为您安排免费补发。",
    ),
    "refunded": ("Order {id} has already been refunded.", "订单 {id} 此前已经退款。"),
    "reshipped": ("Order {id} has already been sent again.", "订单 {id} 此前已经补发。"),
    "delivered": ("Order {id} shows as delivered in {place} on {day}.", "订单 {id} 显示已于 {day} 在 {place} 签收。"),
    "in transit": (
        "Order {id} is on its way. It was last scanned in {place} on {day}.",
        "订单 {id} 仍在运输中，最近一次扫描是 {day}，地点 {place}。",
    ),
    "lost": (
        "Order {id} has not moved since {day} and looks lost. It has not been refunded or sent again.",
        "订单 {id} 自 {day} 起没有物流更新，可能已丢失，目前尚未退款或补发。",
    ),
    "not shipped": ("Order {id} has not been shipped yet.", "订单 {id} 尚未发货。"),
    "unknown": (
        "I cannot find order {id} on your account. Please check the number.",
        "您的账户下没有订单 {id}，请核对订单号。",
    ),
    "ask": ("If a parcel is missing, what is its order number?", "如果包裹没有收到，请告诉我订单号。"),
    "which order": ("Which order would you like refunded? Please give its number.", "请告诉我需要退款的订单号。"),
    "confirm": (
        'Nothing has been refunded. If you want order {id} refunded, reply "refund {id}".',
        "目前没有办理退款。如需为订单 {id} 退款，请回复“退款 {id}”。",
    ),
    "declined": (
        "A colleague has reviewed order {id}, and we cannot refund it.",
        "经人工审核，订单 {id} 无法退款。",
    ),
    "changed": (
        "Order {id} changed while we were checking it, and has not been refunded. Please ask again.",
        "订单 {id} 在审核期间有变动，尚未退款，请重新申请。",
    ),
    "policy": ("{text}\nSource: {source}", "{text}\n来源：{source}"),
    "not covered": (
        "I cannot find that in our policies. A colleague will take over from here.",
        "店铺政策中没有找到相关说明，已为您转交人工客服处理。",
    ),
    "with a colleague": (
        "A colleague is looking at your request, and will get back to you.",
        "您的请求正在由人工客服处理，请稍候。",
    ),
    "handed off": ("A colleague will take over from here.", "已为您转交人工客服处理。"),
}


def order_ids(*messages: str) -> list[str]:
    """The order numbers in some messages, however they were typed: a1001, Ａ１００１, A-1001."""
    text = unicodedata.normalize("NFKC", " ".join(messages)).upper()
    return list(dict.fromkeys(letter + digits for letter, digits in _ORDER_ID.findall(text)))


def in_chinese(messages: Sequence[str], language: str = "auto") -> bool:
    """Goes by the last message that has words: a bare order number has no language."""
    if language != "auto":
        return language == "zh"
    worded = (text for text in reversed(messages) if re.search(r"[\u4e00-\u9fff]|[A-Za-z]{2}", text))
    return bool(re.search(r"[\u4e00-\u9fff]", next(worded, "")))


def say(kind: str, chinese: bool, order: Order | None = None, **values: str) -> str:
    if order:
        values = {"id": order.id, "price": order.price, **(order.scans[-1]._asdict() if order.scans else {})}
    return _SENTENCES[kind][chinese].format(**values)
