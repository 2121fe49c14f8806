"""The failures that a user sees as a message, without a traceback."""

from collections.abc import Collection
from numbers import Integral


class UserError(ValueError):
    """A mistake in the input, the options or the surroundings. The message names the cause and the mend."""


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def require_whole(option: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


class Interrupted(Exception):
    """A signal asked the run to stop, and its progress is saved."""
