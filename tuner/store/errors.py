"""The store raises these errors when it cannot read or write its files."""


class StoreError(RuntimeError):
    """A file of the store cannot be read or written. The message names the file and the cause."""


class UnknownFormat(StoreError):
    """A later version of tunepool wrote the file, so this version must leave it alone."""

    def __init__(self, what: object, found: object, known: int) -> None:
        super().__init__(f"{what} has format {found}, and this tunepool reads formats up to {known}: it is left alone")
        self.found = found
        self.known = known
