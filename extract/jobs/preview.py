"""What an extraction would do, worked out without the weights."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch

from cogex.extract.inference.runners import CPU_PASS_TOKENS
from cogex.extract.inference.transcripts import Speller
from cogex.extract.jobs.activations import ActivationsJob, MarkedExample
from cogex.extract.jobs.building import activations_job
from cogex.extract.jobs.disk import check_room, computing_dtype, likely_site, value_bytes
from cogex.extract.model.checkpoint import Checkpoint
from cogex.extract.model.sites import FoundSite
from cogex.extract.model.weights import loading
from cogex.extract.model.weights.quantization import saved_method
from cogex.planning.remaining import WorkPlan
from cogex.schemas.errors import DamagedStoreError, StoreError, StoreMismatchError
from cogex.schemas.layout import ModelRecord
from cogex.schemas.work import Extraction
from cogex.store import records
from cogex.store.files import Files, Location
from cogex.store.growing import recorded_in
from cogex.store.io.overlay import OverlayFiles
from cogex.store.io.places import open_files
from cogex.store.writing import StoreWriter

#: The largest pass that a GPU is given.
_GPU_PASS_TOKENS = 4096
#: What Python, torch and transformers take before any model is loaded, or a GPU's context.
_OVERHEAD_BYTES = 700_000_000


@dataclass(frozen=True)
class Preview:
    dataset: str
    questions: int
    prompts: int
    chat: bool
    #: The first prompt, decoded from its tokens.
    prompt: str
    #: The same, with ⟦ and ⟧ around each stretch of tokens that is read.
    marked: str
    #: The text of each of those tokens.
    read: list[str]
    pooling: str
    #: How many vectors are stored at each layer.
    vectors: int
    tokens: int
    #: How many of those tokens run, if the model takes the prefix tree.
    tree_tokens: int
    longest: int
    shortened: int
    layers: int
    #: Estimates. The head is stored once, however many datasets a store has.
    states_bytes: int
    head_bytes: int
    device: str
    weights_bytes: int
    #: An estimate of the peak on that device, with the weights.
    memory_bytes: int
    #: How many questions the store still lacks, if one is named, would take them, and can tell.
    questions_left: int | None
    #: Why the store, or its disk, would refuse this work.
    refusal: str | None
    #: How an extension would change the stored questions and layers.
    changes: list[str]


def preview(
    checkpoint: Checkpoint, work: Extraction, store: Location | None, *, extend: bool = False
) -> Preview:
    """Describe one set of activations, and what `store` would do with it."""
    if store:
        checkpoint.follow(store)
        with contextlib.suppress(StoreError):  # The plan reports it.
            work = work.continued(recorded_in(store))
    job = activations_job(checkpoint, work)
    site = likely_site(checkpoint, work.settings)
    config = checkpoint.config.get_text_config(decoder=True)
    batch_size = job.batch_size(config.hidden_size, site)
    tree_tokens = len(job.stats.shared_prefix)
    for start in range(0, len(job.questions), batch_size):
        tree_tokens += job.tree_tokens(slice(start, start + batch_size))

    example, decode = job.example(), job.prompter.decode
    vector_bytes = site.width * value_bytes(computing_dtype(checkpoint))
    head_values = config.vocab_size * config.hidden_size
    weights = loading.weight_bytes(
        checkpoint.config,
        checkpoint.dtype or torch.float32,
        checkpoint.quantize,
        checkpoint.trust_remote_code,
    )
    outlook = _outlook(checkpoint, work, store, extend=extend) if store else _Outlook()
    return Preview(
        dataset=work.data.name,
        questions=len(job.questions),
        prompts=job.stats.prompts,
        chat=job.prompter.chat,
        prompt=decode(example.tokens),
        marked=_marked(job, example),
        read=[decode([example.tokens[place]]) for place in example.read_indices],
        pooling=work.settings.pooling,
        vectors=job.vectors,
        tokens=job.stats.tokens,
        tree_tokens=tree_tokens,
        longest=job.stats.longest,
        shortened=job.stats.shortened,
        layers=len(site.layers),
        states_bytes=round(job.vectors * len(site.layers) * vector_bytes),
        head_bytes=round(head_values * value_bytes(config.dtype or checkpoint.dtype)),
        device=str(checkpoint.device),
        weights_bytes=weights,
        memory_bytes=weights + _working_bytes(checkpoint, job, site, batch_size),
        questions_left=outlook.questions_left,
        refusal=outlook.refusal,
        changes=outlook.changes,
    )


def _marked(job: ActivationsJob, example: MarkedExample) -> str:
    """Spell an example, with brackets around each stretch of tokens that is read."""
    speller = Speller(job.prompter.decode, job.prompter.encode_inserted("a"))
    read_indices = set(example.read_indices)
    parts = []
    for place, text in enumerate(speller.spell(example.tokens)):
        if place in read_indices and place - 1 not in read_indices:
            parts.append("⟦")
        parts.append(text)
        if place in read_indices and place + 1 not in read_indices:
            parts.append("⟧")
    return "".join(parts)


@dataclass(frozen=True)
class _Outlook:
    """What a store would do with some work. The fields are those of `Preview`."""

    questions_left: int | None = None
    refusal: str | None = None
    changes: list[str] = field(default_factory=list)


def _outlook(
    checkpoint: Checkpoint, work: Extraction, store: Location, *, extend: bool
) -> _Outlook:
    try:
        record = _record(checkpoint, computing_dtype(checkpoint), store)
        if record is None:
            return _Outlook()
        plan = WorkPlan(store, [work], extend=extend)
        jobs = [
            activations_job(checkpoint, task.work, task.step)
            for task in plan.tasks
            if isinstance(task.work, Extraction) and task.step.series == work.series
        ]
        left = _questions_left(checkpoint, jobs, _Rehearsal(store, record))
        check_room(checkpoint, store, jobs)
    except StoreError as error:
        return _Outlook(refusal=str(error))
    return _Outlook(questions_left=left, changes=plan.changes())


def _working_bytes(
    checkpoint: Checkpoint, job: ActivationsJob, site: FoundSite, batch_size: int
) -> int:
    """Estimate the memory beside the weights. The checks run the largest pass in float32."""
    config = checkpoint.config.get_text_config(decoder=True)
    width = config.hidden_size
    budget = _GPU_PASS_TOKENS if checkpoint.device.type == "cuda" else CPU_PASS_TOKENS
    tokens = job.largest_pass(budget)

    # Each of these counts the values that one token needs.
    heads = getattr(config, "num_attention_heads", None)
    key_value_heads = getattr(config, "num_key_value_heads", None)
    cached_share = key_value_heads / heads if heads and key_value_heads else 1
    cache = 2 * config.num_hidden_layers * width * cached_share
    mlp = 3 * int(np.max(getattr(config, "intermediate_size", None) or 4 * width))
    residuals = 8 * width
    masks = 2 * tokens

    values = tokens * (cache + mlp + residuals + masks)
    if checkpoint.device.type == "cpu":
        # The head is copied to be stored, and one batch of rows is written as the next is made.
        values += config.vocab_size * width
        vectors_of_question = max(job.choices, job.vectors / len(job.questions))
        values += 3 * batch_size * vectors_of_question * len(site.layers) * site.width
    return _OVERHEAD_BYTES + int(4 * values)


class _Rehearsal(StoreWriter):
    """Opens a store by the real writer's own rules, but whatever it writes stays in memory."""

    @property
    def files(self) -> Files:
        return self._overlay

    @files.setter
    def files(self, real: Files) -> None:
        self._overlay = OverlayFiles(real)


def _record(checkpoint: Checkpoint, dtype: torch.dtype, store: Location) -> ModelRecord | None:
    """Make the model's record, taking on trust from the store what only its weights can tell.

    There is none if the store's own is damaged: only a real run can mend that.
    """
    config = checkpoint.config.get_text_config(decoder=True)
    known: dict[str, Any] = {
        "blocks": config.num_hidden_layers,
        "width": config.hidden_size,
        "dtype": str(dtype).removeprefix("torch."),
    }
    files = open_files(store)
    try:
        stored = records.read_root(files).model
    except DamagedStoreError:
        return None
    except StoreError:
        return ModelRecord(name=checkpoint.name, architecture="", weights="", **known)
    # A checkpoint without options takes on the store's quantisation, and so shows what that is.
    as_stored = Checkpoint(checkpoint.name)
    as_stored.follow(store)
    if (stored.blocks, stored.width) != (known["blocks"], known["width"]):
        differs = "a model of another size"
    elif checkpoint.quantize != as_stored.quantize and not saved_method(checkpoint.config):
        differs = "without --quantize"
    else:
        return stored.model_copy(update=known)
    raise StoreMismatchError(
        f"{files.name} was made with {stored.name}, {differs}. Use what the store has, or write "
        "to another store."
    )


def _questions_left(
    checkpoint: Checkpoint, jobs: Sequence[ActivationsJob], writer: _Rehearsal
) -> int:
    """Count the questions that a set of activations lacks, by opening its tables as a run would."""
    left: set[int] = set()
    for job in jobs:
        step = job.step
        assert step is not None
        step.write_questions(writer)
        site = likely_site(checkpoint, job.settings)
        # Only the loaded model shows such a site's layers and width, but a begun table has them.
        if step.stored and job.settings.site != "residual":
            heads = cast(int | None, step.stored.settings.get("heads"))
            site = FoundSite(list(step.stored.layers), step.stored.sizes["feature"], heads)
        table = job.table_for(writer.model, site, job.batch_size(writer.model.width, site))
        (batches,) = job.batches([writer.table(job.as_stored(table))])
        for batch in batches.pending(mend=step.rereads):
            left.update(step.numbers[batches.span(batch)])
    return len(left)
