"""Every error that cogex raises on purpose. Each message names the cause and the fix."""

from importlib.util import find_spec


class CogexError(Exception):
    """A user's mistake or damaged input. The command line prints it without a traceback."""


class SettingsError(CogexError):
    """An option has a value that cannot work."""


class QuestionsError(CogexError):
    """Questions cannot be read, or cannot serve what was asked of them."""


class ModelError(CogexError):
    """A model cannot be loaded, or cogex cannot prove that it reads the model rightly."""


class StoreError(CogexError):
    """A store cannot be reached, or lacks what was asked for."""


class StoreMismatchError(StoreError):
    """A store holds work made from other weights, questions or settings."""


class DamagedStoreError(StoreError):
    """Part of a store is unfinished, missing or not what was written."""


class MissingExtraError(CogexError, ImportError):
    """An optional dependency is not installed."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise `MissingExtraError` unless all `modules`, which `extra` brings, are installed."""
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtraError(
                f'This needs {module}: run `pip install ".[{extra}]"` in a clone of cogex.'
            )
