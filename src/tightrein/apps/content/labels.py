"""The fixed texts, in English and Chinese."""

from tightrein.kit import Language

_TEXTS = {
    "none": ("There is no new topic.", "没有新选题。"),
    "unwritten": ("No post was written on “{}”. {}", "“{}”没有写成。{}"),
    "draft": ("Draft: {}\nCover: {}", "草稿：{}\n封面：{}"),
    "rejected": ("It was not approved, and stays a draft.", "未获批准，保留为草稿。"),
    "published": ("Published. {}", "已发布。{}"),
    "address": (
        "“{}” is published. Give its address to watch it, or - to end.",
        "“{}”已发布。请填写笔记地址以便跟踪，或填 - 结束。",
    ),
    "again": ("Nothing was sent. {} Put that right, then approve again.", "没有发出任何内容。{} 处理后请再次批准。"),
    "login": (
        "Open the browser with: tightrein run CONFIG.yaml:login",
        "请用此命令打开浏览器：tightrein run CONFIG.yaml:login",
    ),
    "closed": ("The browser is closed, and the profile is saved.", "浏览器已关闭，登录状态已保存。"),
    "barred": ("{} {} Go on watching {}?", "{} {} 继续跟踪 {} 吗？"),
    "yours": (
        "{} commented on {}: “{}” See to it yourself, then give any answer.",
        "{} 在 {} 评论：“{}” 请亲自处理，完成后随意作答。",
    ),
    "watched": (
        "{note}: likes {first.likes} → {last.likes}; {last.comments} comments, {n[replied]} answered, "
        "{n[declined]} replies rejected, {n[handed]} handed to you, {last.left} past the limit.",
        "{note}：点赞 {first.likes} → {last.likes}；评论 {last.comments} 条，已回复 {n[replied]} 条，"
        "驳回 {n[declined]} 条，转人工 {n[handed]} 条，超出上限 {last.left} 条。",
    ),
}


def labels(language: Language) -> dict[str, str]:
    return {name: texts[language == "zh"] for name, texts in _TEXTS.items()}
