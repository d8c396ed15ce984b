"""The errors by which an autotuner decides whether to raise or to fall back."""


class UsageError(Exception):
    """A setting, an option or a call of the user's is wrong. It is raised, and never leads to the fallback."""


class BadValue(UsageError, ValueError):
    pass


class BadType(UsageError, TypeError):
    pass


class BadState(UsageError, RuntimeError):
    """The call cannot be served now, or in this process."""


class PoolKeepsDying(RuntimeError):
    """One pool after another has died without finishing a trial."""
