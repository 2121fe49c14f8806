"""The failures that a user sees as a message, without a traceback."""


class UserError(ValueError):
    """A mistake in the input, the options or the surroundings. The message names the cause and the mend."""


class Interrupted(Exception):
    """A signal asked the run to stop, and its progress is saved."""
