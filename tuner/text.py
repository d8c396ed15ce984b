"""These functions shape the texts of messages and tables."""


def counted(count: int, noun: str, plural: str = "s") -> str:
    """Return a text such as "1 key" or "1,200 keys"."""
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def printable(text: str) -> str:
    """Escape the characters that are not printable, so that a user's text stays on its line and controls nothing."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
