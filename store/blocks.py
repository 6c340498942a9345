"""Write, read and check the blocks of one table."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from cogex.schemas.errors import DamagedStoreError
from cogex.schemas.layout import Table
from cogex.store import chunks
from cogex.store.chunks import Values
from cogex.store.files import Files


class Blocks:
    """A table in a store. A block is done when its digests are there and match its values."""

    def __init__(self, files: Files, table: Table) -> None:
        self.files = files
        self.table = table
        self._digests = chunks.digest_table(table)
        (self._digest_name,) = self._digests.columns
        self._identity = int(table.identity, 16)
        self._slots = {part: slot for slot, part in enumerate(table.parts, start=1)}
        self._rows: dict[int, Values] = {}

    def write(self, block: int, values: Mapping[str, ArrayLike]) -> None:
        """Write a block of every column, and then its digests."""
        table = self.table
        row = np.zeros((1, 1 + len(self._slots)), np.uint64)
        row[0, 0] = self._identity
        for name, column in table.columns.items():
            if not table.has_block(name, block):
                continue
            data = np.asarray(values[name], chunks.DTYPES[column.dtype])
            parts = zip(table.layers, data, strict=True) if table.is_layered(name) else None
            for layer, part in parts or [(None, data)]:
                row[0, self._slots[name, layer]] = chunks.digest(part, name, layer, block)
            self._put(table, name, block, data)
        self._put(self._digests, self._digest_name, block, row)
        self._rows.pop(block, None)

    def read(self, name: str, block: int, layer: int | None = None) -> Values:
        """One block of a column, or of one of its layers, checked against its digest."""
        row = self._rows.pop(block, None)
        if row is None:
            row = self._fetch(self._digests, self._digest_name, block, None)[0]
        if int(row[0]) != self._identity:
            raise self._damaged(block, "was written for another table")
        values = self._fetch(self.table, name, block, layer)
        if chunks.digest(values, name, layer, block) != int(row[self._slots[name, layer]]):
            raise self._damaged(block, f"has other values in {name} than were written")
        self._rows[block] = row
        return values

    def is_done(self, block: int) -> bool:
        try:
            for name, layer in self._slots:
                if self.table.has_block(name, block):
                    self.read(name, block, layer)
        except DamagedStoreError:
            return False
        return True

    def pending(self) -> list[int]:
        """The blocks that are unfinished or damaged. This reads the whole table."""
        return [block for block in range(self.table.blocks) if not self.is_done(block)]

    def _put(self, table: Table, name: str, block: int, data: Values) -> None:
        key = chunks.chunk_key(table, name, block)
        self.files.put(key, chunks.encode(table, name, block, data))

    def _fetch(self, table: Table, name: str, block: int, layer: int | None) -> Values:
        try:
            values = chunks.fetch(self.files, table, name, block, layer)
        except ValueError as error:
            raise self._damaged(block, f"has a damaged file in {name} ({error})") from error
        if values is None:
            unfinished = table is self._digests
            raise self._damaged(block, "is unfinished" if unfinished else f"lacks its {name} file")
        return values

    def _damaged(self, block: int, problem: str) -> DamagedStoreError:
        table = self.table
        command = {"answers": "answer", "ablations": "ablate"}.get(table.kind, "extract")
        return DamagedStoreError(
            f"In {self.files.name}, block {block} of the {table.kind} in {table.group!r} "
            f"{problem}. Run the `cogex {command}` command that wrote it again, which redoes only "
            "what is missing or damaged; if this store is a copy, copy it again."
        )
