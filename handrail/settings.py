"""The kinds of value that `handrail.toml` is made of."""

import re
from contextvars import ContextVar
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from handrail.units import parse_amount, parse_count, parse_duration

currency_in_force: ContextVar[str | None] = ContextVar("currency", default=None)


def anchored(reference: str, root: Path) -> str:
    """A secret's reference that holds from any folder. Evals copy the settings to another root."""
    source, _, name = reference.partition(":")
    return f"file:{root / Path(name).expanduser()}" if source == "file" else reference


def _reference(text: str) -> str:
    if not re.fullmatch(r"(env|file):.+", text):
        raise ValueError('write "env:NAME" or "file:PATH", so that the secret is not in this file')
    return text


def _url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('write a whole address, such as "http://127.0.0.1:8000/v1"')
    if parts.password:
        raise ValueError("an address may not hold a password; give it as a secret")
    return text.strip()


def _url_or_reference(text: str) -> str:
    return text if text.startswith(("env:", "file:")) else _url(text)


# A bare number in a file could be seconds, minutes or hours, so it is read as text and refused.
Seconds = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Count = Annotated[int, BeforeValidator(parse_count)]
Money = Annotated[Decimal, BeforeValidator(lambda v: parse_amount(v, currency_in_force.get()))]
SecretRef = Annotated[str, AfterValidator(_reference)]
Url = Annotated[str, AfterValidator(_url)]
UrlOrRef = Annotated[str, AfterValidator(_url_or_reference)]
Port = Annotated[int, Field(ge=1, le=65535)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
