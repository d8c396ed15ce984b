"""These are the limits on what a daemon accepts. Only the limit on nesting applies to a private pool too."""

MESSAGE_BYTES = 64 << 20  # large blobs travel in chunks, and do not count towards this
# In memory, a list, dict, number or string takes up to a hundred times its bytes in a frame, and text up to four times.
MESSAGE_VALUES = 500_000
BYTES_PER_VALUE = 32  # so many bytes of text count as one more value
VALUES_PER_TASK = 1000  # a worker that was sent more than 500 jobs at once may answer with this many for each
NESTING = 16  # levels of lists and dicts in one message
CONFIGS_PER_SEARCH = 100_000
QUEUED_BYTES = 16 << 30  # the default limit for all clients together
COMPILE_SECONDS = 120  # the default `compile_timeout`, which no daemon shortens
WORKERS_PER_NODE = 4096  # the node's cores plus its devices

TOO_MANY_CONFIGS = f"a daemon takes at most {CONFIGS_PER_SEARCH:,} configs in one search"


def format_bytes(count: int) -> str:
    """Format a number of bytes in MiB or GiB."""
    if count >= 1 << 30:
        return f"{count / (1 << 30):,.1f} GiB"
    return f"{count / (1 << 20):,.1f} MiB"


def message_too_large(size: int) -> str:
    """Return the error text for a message of `size` bytes, which is over the limit."""
    return f"a message of {size:,} bytes is over the limit of {format_bytes(MESSAGE_BYTES)}"
