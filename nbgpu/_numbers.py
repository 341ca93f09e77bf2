"""Numbers as users give them and read them."""

import numbers


def is_whole(value: object) -> bool:
    """NumPy's integers count, and `True` does not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def byte_size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
