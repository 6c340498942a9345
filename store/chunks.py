"""A table's chunks: where their files are, their bytes and their digests.

Zarr's codecs are called directly: that is several times faster than its event loop, tells a missing
chunk from a fill value, and never obeys a store's metadata.
"""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import xxhash
from numcodecs import Blosc, VLenUTF8, blosc
from numcodecs.checksum32 import CRC32C
from numpy.typing import NDArray

from cogex.schemas.layout import Column, Table
from cogex.store.files import Data
from cogex.store.threads import each

Values = NDArray[Any]
#: `Files.get` for one file: given a start and a length.
Getter = Callable[[int, int | None], bytes | None]

MAX_TEXT_BYTES = 2**31 - 1
DTYPES = {"float32": "<f4", "int32": "<i4", "uint64": "<u8", "bool": "?", "string": "O"}
FILL = {"float32": "NaN", "int32": 0, "uint64": 0, "bool": False, "string": ""}
LZ4 = {"cname": "lz4", "clevel": 5, "blocksize": 0}

# Zarr does the same. Blosc's own threads take a global lock, and write a frame in any order.
blosc.use_threads = False


def digest_table(table: Table) -> Table:
    """A table's digest array, described as a table of one column with a row for each block."""
    rows, parts = f"{table.kind}_block", f"{table.kind}_part"
    return Table(
        group=table.group,
        kind=table.kind,
        model=table.model,
        rows=rows,
        block_size=1,
        sizes={rows: table.blocks, parts: 1 + len(table.parts)},
        columns={f"{table.kind}_digest": Column(dtype="uint64", dims=(rows, parts))},
    )


def chunk_key(table: Table, name: str, block: int) -> str:
    indices = (str(block if dim == table.rows else 0) for dim in table.columns[name].dims)
    return "/".join([table.group, name, "c", *indices])


def digest(values: Values, name: str, layer: int | None, block: int) -> int:
    """The digest of one part of one block. It covers the place too, so a swap is noticed."""
    state = xxhash.xxh3_64(f"{name}/{'' if layer is None else layer}/{block}/".encode())
    if values.dtype == object:
        for text in values.flat:
            data = text.encode()
            state.update(len(data).to_bytes(4, "little") + data)
    else:
        state.update(np.ascontiguousarray(values).data.cast("B"))
    return state.intdigest()


def digest_owner(data: bytes | None) -> str | None:
    """The identity of the table that a file of digests was written for, if it can be read."""
    try:
        return f"{int.from_bytes(Blosc().decode(_plausible(data or b''))[:8], 'little'):016x}"
    except (ValueError, RuntimeError):
        return None


def encode(table: Table, name: str, values: Values) -> Data:
    """The bytes of the one file that holds a block of a column."""
    column, shape = table.columns[name], table.chunk_shape(name)
    if not table.is_layered(name):
        return b"".join(_encode(values, column, shape))
    layers = each(lambda i: _encode(values[i : i + 1], column, shape), range(len(values)))
    lengths = np.array([len(frame) + len(checksum) for frame, checksum in layers])
    index = np.column_stack([lengths.cumsum() - lengths, lengths]).astype("<u8").tobytes()
    pieces = [*chain.from_iterable(layers), index, _checksum(index)]
    # NumPy asks for huge pages, and so joins a shard several times as fast as `bytes.join`.
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data


def _encode(values: Values, column: Column, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """One chunk, padded to `shape`: its Blosc frame and the checksum that follows it."""
    if values.shape != shape:
        padded = np.full(shape, FILL[column.dtype], values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    values = np.ascontiguousarray(values)
    raw = VLenUTF8().encode(values) if column.dtype == "string" else values
    frame = Blosc(**LZ4, shuffle=Blosc.SHUFFLE).encode(raw)
    return frame, _checksum(frame)


def _checksum(data: bytes) -> bytes:
    return int(CRC32C.checksum(data)).to_bytes(4, "little")


def most_bytes(table: Table, name: str, *, whole_file: bool = False) -> int:
    """More than any sound chunk, or file, of a column holds. No read asks for more than this."""
    count = math.prod(table.chunk_shape(name))
    chunk = MAX_TEXT_BYTES if table.columns[name].dtype == "string" else 8 * count + 1024
    return chunk * (len(table.layers) if whole_file and table.is_layered(name) else 1)


def extract(get: Getter, table: Table, name: str, layer: int | None) -> bytes | None:
    """One chunk's bytes out of its file, or None if that is absent.

    A layer is fetched without the rest of its shard. Raises ValueError if the index is corrupt.
    """
    if layer is None:
        return get(0, most_bytes(table, name))
    if (data := get(-(16 * len(table.layers) + 4), None)) is None:
        return None
    index = np.frombuffer(_checked(data), "<u8").reshape(len(table.layers), 2)
    offset, length = index[table.layers.index(layer)].tolist()
    if length > most_bytes(table, name) or offset > most_bytes(table, name, whole_file=True):
        raise ValueError("wrong index")
    return get(offset, length)


def decode(data: bytes, table: Table, name: str, block: int) -> Values:
    """One chunk without its padding. Raises ValueError if the bytes are corrupt."""
    values = _decode(_plausible(data), table.columns[name], table.chunk_shape(name))
    return values[tuple(slice(part.stop - part.start) for part in table.region(name, block))]


def _checked(data: bytes) -> memoryview:
    if len(data) <= 4:
        raise ValueError("too short")
    try:
        return memoryview(CRC32C(location="end").decode(data))
    except RuntimeError as error:
        raise ValueError("wrong checksum") from error


def _plausible(data: bytes) -> memoryview:
    """A Blosc frame whose header asks for no more memory than LZ4 could fill from it."""
    frame = _checked(data)
    size, stored = (int.from_bytes(frame[i : i + 4], "little") for i in (4, 12))
    if stored != len(frame) or not 0 < size <= 256 * stored:
        raise ValueError("wrong size")
    return frame


def _decode(data: memoryview, column: Column, shape: tuple[int, ...]) -> Values:
    dtype, count = np.dtype(DTYPES[column.dtype]), math.prod(shape)
    size = int.from_bytes(data[4:8], "little")
    if size < 4 * count if column.dtype == "string" else size != count * dtype.itemsize:
        raise ValueError("wrong size")
    try:
        if column.dtype != "string":
            values = np.empty(shape, dtype)
            Blosc().decode(data, out=values)
            return values
        raw = Blosc().decode(data)
    except RuntimeError as error:
        raise ValueError("not Blosc data") from error
    if int.from_bytes(raw[:4], "little") != count:
        raise ValueError("wrong number of strings")
    return np.asarray(VLenUTF8().decode(raw)).reshape(shape)
