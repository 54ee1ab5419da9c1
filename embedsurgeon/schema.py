"""Reads the TOML files that users write, and turns the first mistake in one into a line with its place."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from . import tables
from .errors import EmbedsurgeonError, unknown


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads("".join(tables.lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise EmbedsurgeonError(f"{path} is not valid TOML ({error}); correct it.") from None


def validated[S: BaseModel](schema: type[S], values: dict[str, Any], what: str) -> S:
    """`what` names the table in a message, such as "concept setting"."""
    try:
        return schema.model_validate(values, context={})
    except ValidationError as error:
        mistakes = error.errors()
    for mistake in mistakes:  # a misspelt key also leaves a key missing, and is the better news
        if mistake["type"] == "extra_forbidden":
            *tables_above, key = mistake["loc"]
            inner: Any = schema
            for name in filter(lambda name: name in getattr(inner, "model_fields", ()), tables_above):
                inner = inner.model_fields[name].annotation
            if tables_above and key in schema.model_fields:
                raise EmbedsurgeonError(f"The {what} {key!r} is under [{tables_above[0]}]; move it above the tables.")
            raise unknown(what, key, getattr(inner, "model_fields", schema.model_fields))
    place = _place(mistakes[0]["loc"], values)
    # A key that may have several types gives one mistake for each.
    reasons = [m["msg"].removeprefix("Value error, ") for m in mistakes if _place(m["loc"], values) == place]
    reason = " or ".join(dict.fromkeys(text[0].lower() + text[1:] for text in reasons))
    raise EmbedsurgeonError(f"The {what} {place} is not valid: {reason}.")


def _place(location: tuple[int | str, ...], values: Any) -> str:
    """Such as "fit.names, entry 3". pydantic's names for the members of a union are left out."""
    place = str(location[0])
    values = values.get(place)
    for key in location[1:]:
        if isinstance(key, int):
            return f"{place}, entry {key + 1},"
        if isinstance(values, dict):
            place, values = f"{place}.{key}", values.get(key)
    return place
