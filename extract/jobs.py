"""Run model work on a store, block by block: resume it, and write while the next block computes."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import torch
from numpy.typing import ArrayLike

from cogex.extract.anatomy import Anatomy
from cogex.extract.checkpoint import Checkpoint, Proven
from cogex.extract.packing import largest_tree
from cogex.extract.progress import Advance, tracked
from cogex.extract.prompter import Prompter
from cogex.extract.runners import Path, Runner
from cogex.extract.selfcheck import Reach, choose_path, make_runner
from cogex.extract.survey import Survey
from cogex.schemas.errors import ModelError
from cogex.schemas.layout import Table
from cogex.schemas.questions import QuestionSet
from cogex.store.blocks import Blocks
from cogex.store.files import Location
from cogex.store.head import write_head
from cogex.store.questions import write_questions
from cogex.store.writing import StoreWriter, library_versions

log = logging.getLogger(__name__)

_FASTEST_FIRST: tuple[Path, ...] = ("tree", "batch", "single")


def default_pass_tokens(width: int) -> int:
    """A tree's attention grows with its square; at this size it costs about a sixth of the rest."""
    return min(max(width, 512), 4096)


class Job(ABC):
    """One table's worth of model work. Making one needs no weights."""

    description: str
    data: QuestionSet
    prompter: Prompter
    survey: Survey

    @abstractmethod
    def table(self, model: Proven) -> Table:
        """The table that this job fills."""

    @abstractmethod
    def compute(self, runner: Runner, rows: slice, advance: Advance) -> Mapping[str, ArrayLike]:
        """One block of every column."""

    def reach(self, anatomy: Anatomy, pass_tokens: int) -> Reach:
        longest, trunk = self.survey.longest, self.survey.trunk
        return Reach(longest, len(trunk) + largest_tree(pass_tokens, longest), trunk)


def run_jobs(checkpoint: Checkpoint, store: Location, jobs: Sequence[Job]) -> None:
    """Do what is missing. Whatever the store refuses, it refuses before any block is computed."""
    try:
        with checkpoint.running() as model:
            for job in jobs:
                _check_vocabulary(model, job)
            tables = [job.table(model) for job in jobs]
            writer = StoreWriter(store, model.record)
            for job in jobs:
                write_questions(writer, job.data)
            claims = [
                _claim(writer, model.anatomy, *pair) for pair in zip(jobs, tables, strict=True)
            ]
            write_head(writer, model.head, jobs[0].prompter.spell)
            for job, (blocks, path) in zip(jobs, claims, strict=True):
                _fill(model.anatomy, job, blocks, path)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            "The device ran out of memory. Finished blocks are kept: free it, or use a larger "
            "one, and run the command again."
        ) from error


def _check_vocabulary(model: Proven, job: Job) -> None:
    embeddings = getattr(model.anatomy.model.get_input_embeddings(), "weight", model.head.weight)
    if job.survey.highest_id >= len(embeddings):
        raise ModelError(
            f"The tokenizer gives token {job.survey.highest_id}, but the model has only "
            f"{len(embeddings)}. Name the model's own tokenizer in --tokenizer."
        )


def _claim(writer: StoreWriter, anatomy: Anatomy, job: Job, table: Table) -> tuple[Blocks, Path]:
    """The job's table, and the way to run it: the recorded one, unless that fails its check."""
    pass_tokens = default_pass_tokens(anatomy.width)
    path = choose_path(anatomy, job.reach(anatomy, pass_tokens))
    details = {
        "path": path,
        "pass_tokens": pass_tokens,
        "device": anatomy.model.device.type,
        "libraries": library_versions(),
        "shortened": job.survey.shortened,
    }
    blocks = writer.table(table.model_copy(update={"details": {**table.details, **details}}))
    recorded = cast(Path, blocks.table.details["path"])
    return blocks, max(path, recorded, key=_FASTEST_FIRST.index)


def _fill(anatomy: Anatomy, job: Job, blocks: Blocks, path: Path) -> None:
    table, pending = blocks.table, blocks.pending()
    if len(pending) < table.blocks:
        log.info(f"{job.description}: {table.blocks - len(pending)} of {table.blocks} blocks done.")
    if not pending:
        return
    start = time.monotonic()
    pass_tokens = cast(int, table.details["pass_tokens"])
    runner = make_runner(anatomy, path, pass_tokens, job.reach(anatomy, pass_tokens))
    questions = sum(table.span(block).stop - table.span(block).start for block in pending)
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as scribe, tracked(job.description, questions) as advance:
        for block in pending:
            values = job.compute(runner, table.span(block), advance)
            if writing:
                writing.result()
            writing = scribe.submit(blocks.write, block, values)
            del values
        assert writing is not None
        writing.result()
    seconds = time.monotonic() - start
    log.info(f"{job.description}: {questions} questions in {seconds:.1f} s ({path} path).")


def refuse_non_finite(what: str, dataset: str, question_id: str) -> ModelError:
    return ModelError(
        f"{what} of question {question_id} in {dataset} is not finite. If the model runs in "
        "float16, it has overflowed: use --dtype bfloat16 or float32, with a new store."
    )
