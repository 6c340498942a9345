"""What runs on a Dask worker. It holds one model, from task to task."""

import contextlib
import gc
import pickle
import socket
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from cogex.extract.checkpoint import Checkpoint, Recipe
from cogex.extract.jobs import Job, Workbench, memory_explained
from cogex.extract.runners import Path
from cogex.schemas.errors import CogexError, ModelError
from cogex.schemas.layout import Attributes, Table

T = TypeVar("T")


@dataclass(frozen=True)
class Order:
    """One command's work."""

    recipe: Recipe
    store: str
    jobs: Sequence[Job]
    share: slice


@dataclass
class _Desk:
    crew: str
    recipe: Recipe
    device: str
    checkpoint: Checkpoint
    ticket: str = ""
    bench: Workbench | None = None


#: Only one thread runs the model. Another may write the block before.
_lock = threading.Lock()
_desks: list[_Desk] = []


def attempt(task: Callable[..., T], *arguments: object) -> T | CogexError:
    """A user's mistake is returned, so that Dask does not log it as a crash."""
    try:
        return task(*arguments)
    except CogexError as error:
        return error


def accelerators() -> dict[str, str]:
    """This worker's GPUs: a name for each that is the same in every process, and its device."""
    host = socket.gethostname()
    if torch.backends.mps.is_available():
        return {f"{host}/mps": "mps"}
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {f"{host}/{card.uuid}": f"cuda:{i}" for i, card in enumerate(cards)}


def prepare(crew: str, ticket: str, packed: bytes, device: str) -> list[tuple[Table, Path]]:
    """Load the model unless it is loaded, check it, and join the order's tables."""
    with _lock:
        order: Order = pickle.loads(zlib.decompress(packed))
        if [(d.crew, d.recipe, d.device) for d in _desks] != [(crew, order.recipe, device)]:
            _clear()
            _desks.append(_Desk(crew, order.recipe, device, order.recipe.on(device)))
        (desk,) = _desks
        desk.ticket, desk.bench = "", None
        with _using(device), desk.checkpoint.running() as model:
            desk.bench = Workbench(model, order.store, order.jobs, order.share)
        desk.ticket = ticket
        return [(claim.blocks.table, claim.path) for claim in desk.bench.claims]


def write_head(ticket: str) -> None:
    with _at_work(ticket) as bench:
        bench.write_head()


def write_block(ticket: str, job: int, block: int) -> Attributes:
    with _at_work(ticket) as bench:
        claim = bench.claims[job]
        if claim.blocks.is_done(block):  # Dask may run a task twice.
            return {}
        values, note = claim.compute(block, lambda _: None)
    claim.blocks.write(block, values, note)
    return note


def release(crew: str) -> None:
    with _lock:
        if _desks and _desks[0].crew == crew:
            _clear()


def _clear() -> None:
    _desks.clear()
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _using(device: str) -> Iterator[None]:
    """Otherwise every worker would take memory on the first GPU too."""
    current = torch.cuda.device(device) if device.startswith("cuda") else contextlib.nullcontext()
    with memory_explained(), current:
        yield


@contextlib.contextmanager
def _at_work(ticket: str) -> Iterator[Workbench]:
    with _lock:
        if not _desks or _desks[0].ticket != ticket or _desks[0].bench is None:
            raise ModelError(
                "Another cogex command has taken over this cluster's workers. Finished blocks are "
                "kept: run this one again when that has ended."
            )
        with _using(_desks[0].device), _desks[0].checkpoint.running():
            yield _desks[0].bench
