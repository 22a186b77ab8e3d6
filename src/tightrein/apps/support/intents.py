"""What a message asks for, as far as patterns can tell. They read text that has passed through `tidy`."""

import re
import unicodedata
from itertools import chain
from typing import Literal

from .sentences import order_ids

Topic = Literal["policy", "refund", "parcel", "other"]


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE | re.DOTALL)


_ID = r"(?<![a-z0-9])[a-z]-?\d{4,}(?![a-z0-9])"
_ORDER = rf"(?:(?:my |the )?order (?:number |no )?|(?:我的)?(?:订单号?|单号) ?)?#?{_ID}"
_ORDERS = rf"(?:orders )?{_ORDER}(?: ?(?:and|&|和|、) ?{_ORDER})*"
_THING = rf"(?:{_ORDERS}(?:, ?{_ORDERS})*|it|this|(?:my|the|this) (?:order|purchase))"
_MONEY = r"(?:a (?:full )?refund|my money back)"
_I_WANT = r"(?:i (?:just )?(?:want|need|demand|request|would like)|i'd like)"
_POLITELY = r"(?:can|could) you (?:please )?(?=refund)"
_ENGLISH = (
    r"(?:(?:hi|hello|yes|so|and|please|just|kindly) )*"
    rf"(?:(?:{_POLITELY})?refund(?: me)?(?: (?:for )?{_THING})?"
    rf"|(?:{_I_WANT}(?: to (?:request|get))?|give me|issue) {_MONEY}(?: (?:for|on|of) {_THING})?"
    rf"|{_I_WANT} {_THING} refunded)"
    r"(?: (?:please|now|at once|immediately|in full|thanks))*"
)
_CHINESE = (
    rf"(?:{_ORDERS} ?)?"
    rf"(?:我|要|想|请|麻烦|帮我|给我|帮忙|申请|办理|直接|马上|立即|立刻|全额|(?:把|给|为) ?{_ORDERS} ?)*"
    rf"(?:退款|退钱|退一下款|把钱退给我)(?: ?{_ORDERS})? ?(?:吧|谢谢)?"
)
# A whole clause, so that "I do not want a refund" and "the refund for A1006 came" are not requests.
_REQUEST = _any(rf"(?:^|(?<=[,.;:!?。\n])|(?<= - )) ?(?:{_ENGLISH}|{_CHINESE}) ?(?=[,.;:!?。\n]| - |$)")

_COMPLAINT = _any(
    r"(?:n't|not) (?:work|fit|like it|charge|turn on|switch on|as described)",
    r"不(?:合适|合身|喜欢|满意|好用|能用|工作|亮)|(?<![款钱])不想?要了",
)
_FAULT = _any(
    rf"(?:{_COMPLAINT.pattern}|\b(?:broken?|cracked|damaged|torn|faulty|defective|leaks|too (?:big|small))"
    r"|坏|碎|破损?|裂缝?|太[大小差])[了的]?$"
)
_DOUBT = _any(
    r"\b(?:do|did|does|wo|ca|would|should)nt\b",
    r"\b(?:no(?! #?[a-z]-?\d)|not|never|cannot|if|unless|whether|when|once(?<!at once)|after|until|or|otherwise"
    r"|maybe|perhaps|later|tomorrow|wait|hold|cancel|stop|forget|scratch|kidding|joking|actually|instead|rather"
    r"|nope|nah|without|decline|refuse|keep\w*|said|says?|told|example)\b|n't",
    r"\b(?:how|what|why|which|question|policy|status|possible|eligible|wonder\w*|can i|may i)\b",
    r"\b(?:part(?:ial|ly)\w*|half|only|difference|postage|shipping|fee)\b",  # less than the whole price
    r"[不别別勿甭没沒若说或撤等先再留]|[无無]需|拒绝|如果|假如|要是|万一|的话|否则|还是|算了|免了|取消|明天|玩笑|比如",
    r"[吗嗎呢么问]|是否|能否|可否|如何|多久|几天|咨询|政策|规定|进度",
    r"部分|一半|只|差价|运费|邮费",
)

_LOST = (
    r"(?:\b(?:lost|missing|stuck|tracking|where is|where's)\b"
    r"|(?:never|not|n't) (?:yet |been )?(?:arrived?|came|come|received?|delivered|moved|shown up|turned up)"
    r"|丢|没有?收到|未收到|没到|不见了|到哪|物流)"
)
_MY_PARCEL = r"\bmy (?:parcel|package|order)\b|我的(?:包裹|快递|订单)"
_GENERAL = r"\b(?:if|policy)\b|如果|要是|假如|万一|政策|规定"

# In order: the first that matches wins.
RULES: dict[re.Pattern[str], Topic] = {
    _any(r"\b(?:(?:speak|talk) (?:to|with)|real person|a human|complaint|lawyer)\b|人工|投诉|律师"): "other",
    _any(rf"\A(?!.*(?:{_GENERAL}))(?=.*(?:{_ID}|{_MY_PARCEL}|包裹|快递)).*?{_LOST}"): "parcel",
    _REQUEST: "refund",
    _any(
        rf"\A(?!.*(?:{_ID}|{_MY_PARCEL})).*?"
        r"(?:\b(?:policy|how (?:long|much|many|do i)|can i|do you)\b"
        r"|政策|规定|多久|几天|多少|怎么|是否|支持|可以|能.{1,12}吗)"
    ): "policy",
}

_FILLER = _any(
    _ID,
    r"\A(?:ok\b|sure\b|好的)",  # later, as in "A1006 is ok", they say that it needs no refund
    r"\b(?:it's|it|is|the|my|orders?|number|no|id|and|sorry|oh|yes|here|i|meant?|please|thanks|thank you)\b",
    r"我的|订单号?|单号|应该|是|和|抱歉|谢谢|[\W_]",
)


def tidy(message: str) -> str:
    """Full-width forms, curly apostrophes and spacing made plain, which also lets a repeat be found in the cache."""
    lines = unicodedata.normalize("NFKC", re.sub("[’‘ʼ`´]", "'", message)).splitlines()
    return "\n".join(filter(None, (" ".join(line.split()) for line in lines)))


def is_only_order_ids(message: str) -> bool:
    """Whether it reads as an answer to "What is the order number?"."""
    return bool(order_ids(message)) and not _FILLER.sub("", re.sub(r"(?i)\bno\b(?!\.? ?#?[a-z]-?\d)", "not", message))


def refund_request(message: str) -> str:
    """The words that plainly ask for a refund, or "" if there are none, or anything else in it casts doubt on them.

    Money moves on this, so it knows the ways to ask, and takes all else as not asking.
    """
    if _DOUBT.search(_COMPLAINT.sub("", message)) or message.count("?") > len(re.findall(f"(?i){_POLITELY}", message)):
        return ""
    request = " ".join(_REQUEST.findall(message))
    # The bare word may be a subject line, so it counts only where nothing else is said.
    is_heading = request.strip().lower() in ("refund", "退款") and _FILLER.sub("", message.replace(request, ""))
    # What follows can take it back in endless ways, and an order named elsewhere may be the one that is fine.
    before, *after = (re.split(r"[,.;:!?。\n]| - ", part) for part in _REQUEST.split(message))
    naming = [] if order_ids(request) else filter(order_ids, before)
    is_clear = all(_FAULT.search(each.strip()) or not _FILLER.sub("", each) for each in chain(naming, *after))
    return request if is_clear and not is_heading else ""
