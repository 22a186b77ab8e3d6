"""The fixed words that the shop's people read, in English and in Chinese."""

from tightrein.kit import Language

_LABELS = {
    "summary": (
        "{drafted} drafted, {person} for a person, {dropped} dropped, {known} handled elsewhere, {left} left.",
        "已起草 {drafted} 封，转人工 {person} 封，按规则忽略 {dropped} 封，已另行处理 {known} 封，未处理 {left} 封。",
    ),
    "more": ("{} more wait.", "另有 {} 封在等待。"),
    "left": ("The next run takes up what is left.", "未处理的邮件留待下次运行。"),
    "spent": ("A budget or a cap ran out.", "预算或额度已用完。"),
    "person": ("For a person", "转人工"),
    "close": (
        "Answer it from your mail program, then close this with any note.",
        "请在邮件程序中回复，再填写备注以关闭此项。",
    ),
    "unreadable": ("It cannot be read", "无法读取"),
    "sender": ("It does not have exactly one usable From address", "发件地址不唯一或不可用"),
    "forged": ("Its sender failed authentication", "发件人未通过身份验证"),
    "reply_to": ("Its Reply-To is not its sender", "回复地址与发件人不一致"),
    "foreign": ("It names an order that is not the sender's", "提到了不属于发件人的订单"),
    "complaint": ("It is a complaint", "这是投诉"),
    "other": ("It needs more than an answer from the orders and notes", "仅凭订单和店铺说明无法答复"),
    "unsure": ("The model is not sure of it", "模型没有把握"),
    "facts": ("The draft failed its check", "草稿未通过核对"),
    "rejected": ("The draft was rejected", "草稿已被驳回"),
    "sent": ("Sent", "已发送"),
}


def label(name: str, language: Language) -> str:
    return _LABELS[name][language == "zh"]
