"""The bytes of every zarr.json in a store."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from cogex.schemas.layout import RUN_KINDS, Attributes, Table
from cogex.store.chunks import DTYPES, FILL, LZ4, digest_table
from cogex.store.records import seal

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


def group_file(attributes: Attributes) -> bytes:
    return _json({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def table_file(table: Table) -> bytes:
    """That of a table's digest array, whose attributes are the table's record."""
    digests = digest_table(table)
    array = _array(digests, *digests.columns)
    return _json({**array, "attributes": seal({"table": table.model_dump(mode="json")})})


def derived_files(tables: Iterable[Table]) -> dict[str, bytes]:
    """The metadata that follows from these tables' records. Only other Zarr readers need it."""
    files = {}
    # A dataset's group shows the settings of its states, if it has any.
    for table in sorted(tables, key=lambda table: table.kind == "states"):
        for name in table.columns:
            files[f"{table.group}/{name}"] = _json(_array(table, name))
        files[table.path] = table_file(table)
        files[table.group] = group_file(table.settings)
        if table.kind in RUN_KINDS:
            files[table.group.rpartition("/")[0]] = group_file({})
    return {f"{path}/zarr.json": data for path, data in files.items()}


def _array(table: Table, name: str) -> dict[str, Any]:
    """A column's zarr.json, spelt out so that it does not follow a Zarr release's defaults."""
    column = table.columns[name]
    size = 1 if column.dtype == "string" else np.dtype(DTYPES[column.dtype]).itemsize
    codecs: list[Any] = [
        {"name": "vlen-utf8", "configuration": {}} if column.dtype == "string" else _BYTES,
        {"name": "blosc", "configuration": {**LZ4, "shuffle": "shuffle", "typesize": size}},
        _CRC,
    ]
    if table.is_layered(name):
        sharding = {
            "chunk_shape": list(table.chunk_shape(name)),
            "codecs": codecs,
            "index_codecs": [_BYTES, _CRC],
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(table.shape(name)),
        "data_type": column.dtype,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": list(table.file_shape(name))},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": FILL[column.dtype],
        "codecs": codecs,
        "dimension_names": list(column.dims),
        "attributes": {},
    }


def _json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True).encode()
