"""Counts and users' values, as messages give them."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def shown(value: object) -> str:
    """A user's value, quoted and short enough for a message."""
    return (
        repr(value[:60] + "..." * (len(value) > 60)) if isinstance(value, str) else f"{value!r:.60}"
    )


def listed(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more
