"""The fixed labels, and the summary that stands above a diff."""

from tightrein.kit import Language

from .trial import Survey, Trial

_WORDS = {
    "passed": (
        "manage.py check passed. New tests, all passing: {}.",
        "manage.py check 通过。新增 {} 个测试，全部通过。",
    ),
    "before": ("Failing before this change, and not counted: {}", "改动前就已失败（不计入）：{}"),
    "failed": ("This did not pass, so it is not offered for approval.", "未能通过，因此不提交审批。"),
    "kept": ("The diff is kept in {}.", "差异保存在 {}。"),
    "rejected": ("Rejected, so nothing was changed.", "已拒绝，未做任何改动。"),
    "applied": (
        "Applied to {}. Run manage.py migrate when you are ready.",
        "已应用到 {}。请自行运行 manage.py migrate。",
    ),
    "unguarded": ("PERMISSION, a view writes with no check", "权限：视图写入数据但没有权限检查"),
    "csrf": ("PERMISSION, no CSRF protection", "权限：关闭了 CSRF 防护"),
    "auth": ("PERMISSION, auth", "权限：认证与授权"),
    "destructive": ("DATABASE, a migration that can lose data", "数据库：可能丢失数据的迁移"),
    "sql": ("DATABASE, raw SQL", "数据库：原生 SQL"),
    "delete": ("DATABASE, delete", "数据库：删除"),
    "write": ("DATABASE, write", "数据库：写入"),
    "migration": ("DATABASE, migration", "数据库：迁移"),
    "model": ("DATABASE, model", "数据库：模型"),
}


def say(language: Language, key: str, value: object = "") -> str:
    return _WORDS[key][language == "zh"].format(value)


def summary(language: Language, before: Survey, tried: Trial) -> str:
    lines = [say(language, "failed"), *tried.problems] if tried.problems else [say(language, "passed", tried.passed)]
    lines += [say(language, "before", ", ".join(before.failed))] if before.failed else []
    gravest_first = sorted(tried.flags, key=lambda flag: [*_WORDS].index(flag[0]))
    return "\n".join(lines + [f"[{say(language, kind)}] {place}" for kind, place in gravest_first])
