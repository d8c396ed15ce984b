"""Short, stable names for things made of several parts."""

import hashlib


def digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
