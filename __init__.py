"""Measure what a language model knows against what it says.

Each public name is imported on first use, so that a laptop without torch can use the analyses.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cogex.schemas.errors import CogexError as CogexError

_HOMES = {
    "CogexError": "schemas.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'cogex' has no attribute {name!r}")
    return getattr(import_module(f"cogex.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
