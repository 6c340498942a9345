"""Read a store's records: its model, its tables, and the index of them."""

import json
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cogex.schemas.errors import DamagedStoreError, StoreError
from cogex.schemas.layout import (
    FORMAT_VERSION,
    HEAD,
    INDEX,
    RUN_KINDS,
    InnerPath,
    ModelRecord,
    Table,
    fingerprint,
)
from cogex.store.files import Files

ROOT_KEY = "zarr.json"
INDEX_KEY = f"{INDEX}/zarr.json"


def seal(attributes: dict[str, Any]) -> dict[str, Any]:
    """Add the digest that `_unsealed` checks."""
    return {**attributes, "digest": fingerprint(attributes)}


def _damaged(files: Files, key: str, problem: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"In {files.name}, {key} {problem}. Run the command that wrote it again, which keeps "
        "finished work; if this store is a copy, copy it again."
    )


def _attributes(files: Files, key: str) -> dict[str, Any] | None:
    data = files.get(key)
    if data is None:
        return None
    try:
        return dict(json.loads(data).get("attributes", {}))
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise _damaged(files, key, "is damaged") from error


def _unsealed(files: Files, key: str, attributes: dict[str, Any], field: str, kind: Any) -> Any:
    if attributes.pop("digest", None) != fingerprint(attributes):
        raise _damaged(files, key, "is not what was written")
    try:
        return TypeAdapter(kind).validate_python(attributes.get(field))
    except ValidationError as error:
        raise _damaged(files, key, f"is invalid: {error.errors()[0]['msg']}") from error


def read_model(files: Files) -> ModelRecord:
    attributes = _attributes(files, ROOT_KEY)
    version = (attributes or {}).get("format_version")
    if attributes is None or not isinstance(version, int):
        if files.get(INDEX_KEY) is not None:
            raise _damaged(files, ROOT_KEY, "is missing or damaged")
        raise StoreError(
            f"There is no cogex store at {files.name}. Check the path; `cogex extract` makes one."
        )
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{files.name} has store format {version}, and this cogex reads up to format "
            f"{FORMAT_VERSION}. Upgrade cogex."
        )
    model: ModelRecord = _unsealed(files, ROOT_KEY, attributes, "model", ModelRecord)
    return model


def read_table(files: Files, path: str) -> Table:
    key = f"{path}/zarr.json"
    attributes = _attributes(files, key)
    if attributes is None:
        raise _damaged(files, key, "is missing")
    table: Table = _unsealed(files, key, attributes, "table", Table)
    if table.path != path:
        raise _damaged(files, key, f"describes {table.path}, so it was moved or swapped")
    return table


def has_table(files: Files, path: str) -> bool:
    return files.get(f"{path}/zarr.json") is not None


def table_paths(files: Files) -> list[str]:
    """Every table: those in the index, and any that a listing shows beyond them."""
    listed = set(_listed(files))
    try:
        attributes = _attributes(files, INDEX_KEY) or {}
        listed.update(_unsealed(files, INDEX_KEY, attributes, "tables", list[InnerPath]))
    except DamagedStoreError:
        if not listed and not files.children(""):
            raise
    return sorted(listed)


def _listed(files: Files) -> list[str]:
    paths = [f"{HEAD}/head_digest"]
    for dataset in files.children(""):
        if dataset not in (HEAD, INDEX, ROOT_KEY):
            paths += [f"{dataset}/questions_digest", f"{dataset}/states_digest"]
            for kind in RUN_KINDS:
                runs = files.children(f"{dataset}/{kind}")
                paths += [f"{dataset}/{kind}/{run}/{kind}_digest" for run in runs]
    return [path for path in paths if has_table(files, path)]
