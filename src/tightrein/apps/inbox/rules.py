"""What the headers alone decide."""

import re
from email.message import Message

from .config import Config
from .mail import Mail, addresses

_AWAY = (
    r"(?i)\W*(auto(matic)?[ -]?(reply|response)|out of (the )?office( auto.?reply)?|自动[回答]复|自動回覆)\s*[]:：】]"
)


def dropped(mail: Mail, headers: Message, config: Config) -> str:
    """The rule by which nobody needs to read it, if there is one."""

    def value(name: str) -> str:
        return headers.get(name, "").strip().lower()

    sender = mail.senders[0].lower() if len(mail.senders) == 1 else ""
    if re.match(r"(mailer-daemon|postmaster)@", sender) or headers.get_content_type() == "multipart/report":
        return "bounce"
    if value("Return-Path") == "<>":
        return "automatic"
    if value("List-Id") or value("List-Unsubscribe") or value("Precedence") in ("bulk", "list", "junk"):
        return "list"
    if value("Auto-Submitted").startswith("auto-replied") or value("Precedence") == "auto_reply":
        return "automatic"
    if value("X-Autoreply") or value("X-Autorespond") or re.match(_AWAY, mail.subject):
        return "automatic"
    own = {each.lower() for each in (config.address, *config.own)}
    if sender in own:  # a contact form writes as the shop, with the customer in Reply-To
        return "" if {each.lower() for each in addresses(headers, "Reply-To")} - own else "own"
    robot = value("Auto-Submitted").startswith("auto") or re.match(r"(no|do[._-]?not)[._-]?reply\b", sender)
    return "automatic" if robot and not _redirected(mail, headers) else ""


def doubt(mail: Mail, headers: Message) -> str:
    """Why the sender cannot be taken for the owner of their address's orders, if so."""
    if len(mail.senders) != 1 or mail.senders == ["?"]:
        return "sender"
    for results in headers.get_all("Authentication-Results", []):
        # A forger can add a header that passes, but cannot remove the one that fails.
        bare = re.sub(r'\([^()]*\)|"[^"]*"', "", results.lower())
        found = {"=".join(pair) for pair in re.findall(r"(?:^|;)\s*(dmarc|dkim|spf)\s*=\s*(\w+)", bare)}
        if "dmarc=fail" in found or (found & {"spf=fail", "spf=softfail", "dkim=fail"} and "dmarc=pass" not in found):
            return "forged"
    return "reply_to" if _redirected(mail, headers) else ""


def _redirected(mail: Mail, headers: Message) -> bool:
    return bool({each.lower() for each in addresses(headers, "Reply-To")} - {each.lower() for each in mail.senders})
