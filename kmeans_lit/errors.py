"""The failures that a user sees as a message, without a traceback."""

import re
from collections.abc import Collection
from numbers import Integral
from typing import Any

# What precedes a URL's host. In abfs://container@account it is no secret. A pasted password may hold / or @.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]*:(?!:|\d+/)(?:(?!://)\S)*@|(?<!abfs://)(?<!abfss://)[^/\s]*@)")
# Outside HTTP, a question mark may be a glob's.
_QUERY = re.compile(r"""(https?://[^\s?]*|://\S*?(?=\?[\w.%-]+=))\?\S*?(?=['",.:)]*(\s|$))""", re.IGNORECASE)


def redacted(text: str) -> str:
    """Return `text` with the logins and the queries of its URLs left out, since they may be credentials."""
    return _LOGIN.sub("", _QUERY.sub(r"\1", text))


class UserError(ValueError):
    """A mistake in the input, the options or the surroundings. The message names the cause and the mend."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class StoreError(UserError):
    """The store behind a URL does not give or take what it is asked to."""


class StoreOutage(StoreError):
    """It has been asked again and again."""


class StoreRefusal(StoreError):
    """Asking again is of no use."""


class TooFewDistinct(UserError):
    """Every row lies on a center, and some clusters are left over."""


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def require_whole(option: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def plain(option: Any) -> Any:
    """Return NumPy's scalars as Python's, also in a list. A checkpoint that held one would not load weights-only."""
    if isinstance(option, list | tuple):
        return [plain(item) for item in option]
    return option.item() if getattr(option, "ndim", None) == 0 else option


class Interrupted(Exception):
    """A signal asked the run to stop, and its progress is saved."""
