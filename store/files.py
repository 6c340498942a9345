"""A store's bytes: in a local folder, or behind an fsspec URL."""

import contextlib
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import fsspec

from cogex.schemas.errors import StoreError, require_extra

Location = str | os.PathLike[str]


class Files(ABC):
    """Whole-file writes that are never seen half done, and reads that tell absent from failed."""

    name: str

    @abstractmethod
    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        """A file's bytes, or None if it is absent. A negative `start` counts from the end."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write a file, replacing any that is there."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> None:
        """Write a file unless it exists. Of several callers at once, one wins."""

    @abstractmethod
    def children(self, key: str) -> list[str]:
        """The names in a folder; none if it is absent or cannot be listed."""

    @contextlib.contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each fsspec back end raises its own client's errors.
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise StoreError(
                f"Cannot {verb} {key or 'the root'} in {self.name}: {cause}. Finished work is "
                "kept; run the command again once that is put right."
            ) from error


class LocalFiles(Files):
    def __init__(self, path: str) -> None:
        self.name = path
        self._root = Path(path).expanduser().absolute()

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        absent = contextlib.suppress(FileNotFoundError, NotADirectoryError)
        with self._explained("read", key), absent, (self._root / key).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size + start, 0) if start < 0 else min(start, size))
            return file.read(size if length is None else min(length, size))
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            staged.replace(self._root / key)

    def create(self, key: str, data: bytes) -> None:
        target = self._root / key
        with self._staged(key, data) as staged, contextlib.suppress(FileExistsError):
            try:
                target.hardlink_to(staged)
            except FileExistsError:
                raise
            except OSError:  # No hard links here, as on exFAT and some network mounts.
                with target.open("xb") as file:
                    file.write(data)

    def children(self, key: str) -> list[str]:
        folder = self._root / key
        with self._explained("list", key):
            return sorted(p.name for p in folder.iterdir()) if folder.is_dir() else []

    @contextlib.contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        staged = (self._root / key).with_name(f".{uuid.uuid4().hex}.partial")
        with self._explained("write", key):
            staged.parent.mkdir(parents=True, exist_ok=True)
            try:
                staged.write_bytes(data)
                yield staged
            finally:
                staged.unlink(missing_ok=True)


class RemoteFiles(Files):
    def __init__(self, url: str) -> None:
        self.name = re.sub(r"://[^/@]*@", "://", url)
        if url.startswith("s3://"):
            require_extra("s3", "s3fs")
        with self._explained("open", ""):
            self._fs, root = fsspec.url_to_fs(url)
        self._root: str = root.rstrip("/") + "/" if root else ""

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        end = None if length is None else start + length
        with self._explained("read", key), contextlib.suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._root + key, start=start or None, end=end))
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._explained("write", key):
            self._fs.pipe_file(self._root + key, data)

    def create(self, key: str, data: bytes) -> None:
        with self._explained("write", key), contextlib.suppress(FileExistsError):
            self._fs.pipe_file(self._root + key, data, mode="create")

    def children(self, key: str) -> list[str]:
        self._fs.invalidate_cache()
        with self._explained("list", key), contextlib.suppress(FileNotFoundError):
            paths = self._fs.ls(self._root + key, detail=False)
            return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)
        return []


def open_files(location: Location) -> Files:
    """Reach a path or URL. Nothing is created."""
    where = os.fspath(location)
    if where.startswith("file://"):
        return LocalFiles(where.removeprefix("file://"))
    return RemoteFiles(where) if "://" in where else LocalFiles(where)
