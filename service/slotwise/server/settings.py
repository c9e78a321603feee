"""Settings of the server roles. Each is read from `SLOTWISE_` and its name in capitals."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, FilePath, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from slotwise.common.errors import InputError
from slotwise.common.units import parse_duration

Seconds = Annotated[
    float,
    BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value),
    Field(ge=0),
]
"""A duration, typed like `90s` or `1h30m`."""


def _check_store_url(url: str) -> str:
    if not re.fullmatch(r"s3://[\w.-]+(/[^?#]*)?", url := url.strip()):
        raise ValueError("write it like s3://bucket/prefix, with its keys in the AWS_ variables")
    return url.rstrip("/")


StoreUrl = Annotated[str, AfterValidator(_check_store_url)]
"""The object store for output and files. Without one, they stay in PostgreSQL."""


class RoleSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SLOTWISE_", env_ignore_empty=True)

    database_url: str = Field(repr=False)
    tls_ca: Path | None = None
    """What other roles' certificates are checked against."""
    metrics_listen: str | None = None
    """Where to serve Prometheus metrics, as `HOST:PORT`."""

    @classmethod
    def load(cls, **options: Any) -> Self:
        """The environment, overridden by those command-line options that are not None."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            problem = "must be set" if first["type"] == "missing" else first["msg"]
            raise InputError(f"SLOTWISE_{str(first['loc'][0]).upper()}: {problem}") from None


class ListenSettings(RoleSettings):
    listen: str
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
