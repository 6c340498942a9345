"""A few threads, for work that mostly waits on a disk, a server or a codec."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_THREADS = 4


def each(call: Callable[[int], T], numbers: Iterable[int]) -> list[T]:
    """Call a function on each block or layer, a few at a time. The results are in order."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(call, numbers))
