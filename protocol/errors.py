"""These errors tell an autotuner whether to raise or to fall back to tuning in the caller."""


class UsageError(Exception):
    """One of the user's settings, options or calls is wrong. This error never leads to the fallback."""


class BadValue(UsageError, ValueError):
    """The user has given a value that is not allowed."""


class BadType(UsageError, TypeError):
    """The user has given a value of the wrong type."""


class BadState(UsageError, RuntimeError):
    """The user's call cannot be served now, or cannot be served in this process."""


class PoolKeepsDying(RuntimeError):
    """One pool after another has died without finishing a trial."""
