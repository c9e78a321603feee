"""The channels that a farm file offers for notices, and who may be told through them."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from slotwise.common.errors import FieldError, InputError, did_you_mean, quoted
from slotwise.farmfile.fields import Keyword, OneOrMany, Section

# Narrower than mail allows: `%`, `!` and quotes could route a message on to another domain.
_MAILBOX = r"(?=[^@]{1,64}(?:@|$))[A-Za-z0-9_][A-Za-z0-9_+'-]*(?:\.[A-Za-z0-9_+'-]+)*"
_DOMAIN = r"(?=.{1,253}$)[a-z0-9-]+(?:\.[a-z0-9-]+)*"


def _like(pattern: str, complaint: str) -> AfterValidator:
    def check(text: str) -> str:
        # The text is not repeated, in case a secret address was typed in its place.
        if not re.fullmatch(pattern, text):
            raise InputError(complaint)
        return text

    return AfterValidator(check)


ChannelName = Annotated[str, _like(r"[A-Za-z0-9_.-]{1,64}", "use 1 to 64 letters, digits or _.-")]
_Variable = Annotated[
    str,
    _like(
        r"[A-Za-z_][A-Za-z0-9_]*",
        "name the workers' environment variable that holds the address, such as CHAT_URL; "
        "anyone can read this file",
    ),
]
_Domain = Annotated[str, Keyword, _like(_DOMAIN, "write a domain like example.com")]
_Address = Annotated[str, _like(f"{_MAILBOX}@{_DOMAIN}", "write it like farm@example.com")]


class Channel(Section):
    """A mail server if it has `domains`, and otherwise a webhook."""

    env: _Variable
    """The workers' environment variable that holds its URL."""
    domains: Annotated[tuple[_Domain, ...], OneOrMany] = ()
    """Where mail may go. The first is for an address that has none."""
    sender: _Address | None = None

    def address_for(self, given: str) -> str:
        """The whole mail address for a user's name or an address. Raises `InputError`."""
        mailbox, at, domain = given.partition("@")
        domain = domain.lower() if at else self.domains[0]
        if not re.fullmatch(_MAILBOX, mailbox):
            raise InputError(f"{quoted(given)} is not a plain mail address")
        if domain not in self.domains:
            raise InputError(f"mail may go to {', '.join(self.domains)}, not to {quoted(domain)}")
        return f"{mailbox}@{domain}"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sender and not self.domains:
            raise FieldError("a mail channel also needs the domains that it may send to", "sender")
        return self


def recipient(channels: Mapping[str, Channel], given: str, user: str) -> str:
    """One of a task's `notify` in full: `CHANNEL`, or `CHANNEL:ADDRESS`. Raises `InputError`."""
    name, colon, address = (part.strip() for part in given.partition(":"))
    if name not in channels:
        hint = did_you_mean(name, channels) if channels else "; the farm file has none"
        raise InputError(f"there is no channel {quoted(name)}{hint}")
    if channels[name].domains:
        return f"{name}:{channels[name].address_for(address if colon else user)}"
    if colon:
        raise InputError(f"the channel {quoted(name)} is not for mail, so it takes no address")
    return name
