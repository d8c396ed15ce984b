"""What can go wrong with stored things."""


class StoreError(RuntimeError):
    """Its text names the file and the cause."""


class UnknownFormat(StoreError):
    """A later tunepool wrote it, so it must be left alone."""

    def __init__(self, what: object, found: object, known: int) -> None:
        super().__init__(f"{what} has format {found}, and this tunepool reads formats up to {known}: it is left alone")
        self.formats = found, known
