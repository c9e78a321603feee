"""Sending a notice by SMTP."""

import smtplib
import ssl
from contextlib import closing, suppress
from datetime import UTC
from email.message import EmailMessage
from urllib.parse import unquote, urlsplit

from slotwise.common.errors import printable
from slotwise.dispatch.notices.wording import facts, headline
from slotwise.pushqueue.outcomes import DONE, Outcome, Verdict
from slotwise.v1.stored_pb2 import Notice

_NO_SUCH_MAILBOX = b"5.1.1"


def send(url: str, sender: str, notice: Notice, timeout_seconds: float) -> Verdict:
    """Blocks until the server answers. Raises `OSError` if it does not."""
    try:
        _send(url, _message(sender, notice), timeout_seconds)
    except smtplib.SMTPRecipientsRefused as error:
        return _refusal(notice, *error.recipients[notice.address])
    except smtplib.SMTPResponseException as error:
        return _refusal(notice, error.smtp_code, error.smtp_error)
    except smtplib.SMTPNotSupportedError as error:
        return Verdict(Outcome.FATAL, "UNIMPLEMENTED", f"the channel {notice.channel}: {error}")
    return DONE


def _send(url: str, message: EmailMessage, timeout_seconds: float) -> None:
    place = urlsplit(url)
    host = place.hostname or ""
    server: smtplib.SMTP
    if place.scheme == "smtps":
        tls = ssl.create_default_context()
        server = smtplib.SMTP_SSL(host, place.port or 0, timeout=timeout_seconds, context=tls)
    else:
        server = smtplib.SMTP(host, place.port or 0, timeout=timeout_seconds)
    with closing(server):
        if place.username:
            # A password is never sent in the clear.
            if place.scheme == "smtp":
                server.starttls(context=ssl.create_default_context())
            server.login(unquote(place.username), unquote(place.password or ""))
        server.send_message(message)
        # The server has the mail, so a failure now must not send it again.
        with suppress(OSError):
            server.quit()


def _message(sender: str, notice: Notice) -> EmailMessage:
    message = EmailMessage()
    message["From"] = sender
    message["To"] = notice.address
    message["Subject"] = headline(notice)
    message["Date"] = notice.time.ToDatetime(UTC)
    message["Message-ID"] = f"<{notice.id}@{sender.partition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    known = facts(notice)
    shown = ("name", "project", "queue", "time", "message")
    details = [printable(f"{key.capitalize()}: {known[key]}") for key in shown if known[key]]
    lines = [f"{headline(notice)}.", "", *details, "", f"For more: slotwise show {notice.task_id}"]
    message.set_content("\n".join(lines), cte="quoted-printable")
    return message


def _refusal(notice: Notice, code: int, reason: bytes | str) -> Verdict:
    reason = reason.encode() if isinstance(reason, str) else reason
    if code < 500:
        outcome = Outcome.TRANSIENT
    elif reason.startswith(_NO_SUCH_MAILBOX):
        # A user's slip, which no operator could mend.
        outcome = Outcome.IGNORE
    else:
        outcome = Outcome.FATAL
    said = reason.decode(errors="replace")
    return Verdict(outcome, f"SMTP_{code}", f"the channel {notice.channel} refused it: {said}")
