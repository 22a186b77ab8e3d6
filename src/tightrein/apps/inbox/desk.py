"""Each mail that needs a person is a run of its own, so that none waits for another."""

import contextlib
import re
from dataclasses import dataclass

from tightrein import Call, Channel, StepFailed, StepRefused, Workflow, ask, step, tool, workflow
from tightrein.kit import Language

from .config import Config, naming_the_extra
from .labels import label
from .mail import Mail
from .sending import compose, keep, submit


@dataclass
class Job:
    """It has a draft, or the reason why it has none."""

    mail: Mail
    where: str
    language: Language
    draft: str = ""
    why: str = ""

    @property
    def heading(self) -> str:
        return f"{', '.join(self.mail.senders)[:200] or '?'}: {self.mail.subject} ({self.where})"


def desk(config: Config) -> Workflow[Job, str]:
    with naming_the_extra():
        channel = Channel(config.notify.get_secret_value()) if config.notify else None

    @tool(effect="write", timeout=600)
    def send_reply(to: str, subject: str, body: str, thread: list[str], answers: str, note: str, call: Call) -> str:
        """Send this reply to a customer."""
        data = compose(config, call.run_id, to, subject, body, thread)
        if config.smtp:
            return submit(config.smtp, config.address, to, data)
        assert config.outbox
        return keep(config.outbox / f"{call.run_id}.eml", data)

    @tool(effect="idempotent")  # better told twice than not at all
    async def notify(title: str, text: str, call: Call) -> None:
        """Tell the shop's people."""
        assert channel
        await channel.asend(title, f"{text}\ntightrein show {call.run_id}")

    @workflow
    async def inbox_mail(job: Job) -> str:
        """Sends one reply once it is approved, or keeps one mail before a person."""
        mail, why, note = job.mail, job.why, ""
        # A mail reader would decode "=?" in a subject, into words that nobody approved.
        subject = re.sub(r"(?i)^(re: *)*", "Re: ", mail.subject, count=1).replace("=?", "= ?").strip()
        said = f"{mail.text[:2_000]}\n\n{', '.join(mail.attachments)[:500]}".strip()
        while not why:
            try:
                sent = await step(send_reply, mail.senders[0], subject, job.draft, mail.thread, said, note)
                return f"{label('sent', job.language)}: {sent}"
            except StepRefused as refusal:
                note = str(refusal)  # the server's refusal comes back as a new approval
                why = label("rejected", job.language) if refusal.rejected else ""
        title = f"{label('person', job.language)}: {why}"
        if channel:
            with contextlib.suppress(StepFailed):  # it is logged, and the question below still waits
                await step(notify, title, job.heading)
        return await ask(f"{title}\n{job.heading}\n{label('close', job.language)}\n\n{said}".strip())

    return inbox_mail
