"""The settings of the question readers, and the limits past which they refuse a file."""

import io
from typing import Literal

from pydantic import BaseModel, ConfigDict, field_validator

from cogex.schemas.options import AnswerFormat

Role = Literal[
    "question", "choices", "answer", "wrong", "statement", "context", "id", "split", "subject"
]

MAX_CHOICES = 256
MAX_DEPTH = 32
MAX_RECORD_CHARS = 1_000_000
MAX_FILE_BYTES = 2**30
MAX_COMPRESSION = 200
"""How many times its own size a compressed file may unpack to, once past 32 MiB."""


class ReadOptions(BaseModel):
    """What a user can say about files where detection cannot tell. Unset means: detect it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    fields: dict[Role, str] = {}
    """The field or column that plays each role. An empty name turns a role off."""
    answer_format: AnswerFormat | None = None
    encoding: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] = ()
    """Column names for a table that has no header."""
    sheet: str | None = None
    choice_separator: str | None = None
    """What stands between the choices, where one cell holds them all."""
    keep_labels: bool = False
    """Keep an "A." or "(A)" that starts every choice."""
    skip_bad: bool = False

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is not a text encoding; try cp1252 or gb18030") from None
        return name

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, mark: str | None) -> str | None:
        mark = "\t" if mark in ("tab", r"\t") else mark
        if mark is not None and (len(mark) != 1 or mark in '"\r\n '):
            raise ValueError("it must be `tab` or one character, other than a quote or a space")
        return mark
