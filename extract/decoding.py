"""Generate replies: in rows that grow from a prefix tree, or through transformers' `generate`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from cogex.extract.forward import Reading, forward
from cogex.extract.packing import Tokens
from cogex.extract.rows import Rows
from cogex.extract.runners import Runner, TreeRunner
from cogex.extract.sampling import choose, penalised
from cogex.schemas.errors import ModelError
from cogex.schemas.settings import Sampling


@dataclass
class Reply:
    prompt: Tokens
    #: The most tokens that it may have.
    room: int
    stream: np.random.Generator
    #: Says why the reply ends, if it does, given its tokens with the newest last.
    ends: Callable[[Tokens], str | None]
    tokens: Tokens = field(default_factory=list)
    stop: str | None = None


#: Replies that are now finished, and what was read at the end of their prompts, a row each.
Finished = tuple[list[int], Reading]


@dataclass(frozen=True)
class Decoder:
    runner: Runner
    sampling: Sampling
    #: The layers whose states are read at the end of each prompt.
    layers: Sequence[int]
    #: The most replies in one batch, and the most tokens, with prompts and padding, in all of them.
    batch_replies: int
    batch_tokens: int

    def run(self, replies: Sequence[Reply]) -> Iterator[Finished]:
        """Finish every reply, a batch at a time."""
        runner = self.runner
        treed: list[int] = []
        by_length: dict[int, list[int]] = defaultdict(list)
        for i in sorted(range(len(replies)), key=lambda i: replies[i].prompt):
            length = len(replies[i].prompt)
            fits = isinstance(runner, TreeRunner) and runner.can_share(length + replies[i].room)
            (treed if fits else by_length[length]).append(i)
        for members in self._tree_batches(replies, treed):
            yield members, self._on_tree([replies[i] for i in members])
        # Prompts of one length need no padding, which some architectures would read.
        for length, group in by_length.items():
            size = min(self.batch_replies, max(runner.pass_tokens // length, 1))
            for start in range(0, len(group), size):
                members = group[start : start + size]
                yield members, self._plainly([replies[i] for i in members])

    def _tree_batches(self, replies: Sequence[Reply], order: list[int]) -> Iterator[list[int]]:
        """As few batches as the limits allow, of one size: a small batch is slow for each reply."""
        if order:
            longest = max(len(replies[i].prompt) + replies[i].room for i in order)
            size = max(min(self.batch_replies, self.batch_tokens // longest), 1)
            yield from (part.tolist() for part in np.array_split(order, -(-len(order) // size)))

    def _step(self, replies: Sequence[Reply], logits: torch.Tensor) -> torch.Tensor:
        """Add a token to each reply."""
        if not logits.amax(1).isfinite().all():
            raise ModelError(
                "The model's logits are not finite. If it runs in float16, it has overflowed: "
                "use --dtype bfloat16 or float32, with a new store."
            )
        histories = [reply.prompt + reply.tokens for reply in replies]
        longest = max(map(len, histories))
        seen = np.array([h + h[:1] * (longest - len(h)) for h in histories])
        draws = torch.tensor([reply.stream.random() for reply in replies], device=logits.device)
        scores = penalised(logits, torch.from_numpy(seen).to(logits.device), self.sampling.penalty)
        tokens = choose(scores, self.sampling, draws)
        for reply, token in zip(replies, tokens.tolist(), strict=True):
            reply.tokens.append(token)
            full = len(reply.tokens) == reply.room
            reply.stop = reply.ends(reply.tokens) or ("length" if full else None)
        return tokens

    def _on_tree(self, replies: list[Reply]) -> Reading:
        """Each prompt runs once, however many replies it has. A finished reply leaves the batch."""
        runner, anatomy = self.runner, self.runner.anatomy
        assert isinstance(runner, TreeRunner)
        prompts = [reply.prompt for reply in replies]
        rows = Rows(runner, list(map(len, prompts)), max(reply.room for reply in replies))
        readings, members = [], []
        for batch in runner.passes(prompts):
            ends = np.array([path[-1] for path in batch.paths])
            spans = list(ends[:, None])
            readings.append(
                forward(anatomy, batch.inputs, layers=self.layers, spans=spans, logits_at=ends)
            )
            rows.fill(batch.inputs, batch.paths)
            members += batch.members
        assert members == sorted(members)  # The replies came sorted, as a tree sorts them.
        first = Reading.joined(readings)
        logits = first.logits
        while True:
            assert logits is not None
            tokens = self._step(replies, logits)
            live = [i for i, reply in enumerate(replies) if reply.stop is None]
            if not live:
                return first
            if len(live) < len(replies):
                order = rows.keep(live)
                replies, tokens = [replies[i] for i in order], tokens[order]
            logits = forward(anatomy, rows.extend(tokens), logits_at=np.arange(len(live))).logits

    def _plainly(self, replies: list[Reply]) -> Reading:
        """`generate` knows each architecture's cache. It is made to take the tokens chosen here."""
        runner, anatomy = self.runner, self.runner.anatomy
        ids = torch.tensor([reply.prompt for reply in replies], device=runner.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        last = np.arange(1, len(ids) + 1) * ids.shape[1] - 1
        first = forward(
            anatomy,
            {**inputs, "use_cache": False},
            layers=self.layers,
            spans=list(last[:, None]),
            logits_at=last,
        )

        def force(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            live = [i for i, reply in enumerate(replies) if reply.stop is None]
            forced = torch.zeros_like(logits)
            if live:
                forced[live, self._step([replies[i] for i in live], logits[live].float())] = 1
            return forced

        def done(*_: object, **__: object) -> torch.Tensor:
            return torch.tensor([reply.stop is not None for reply in replies], device=ids.device)

        model: Any = anatomy.model
        # A checkpoint's own generation config would fill in any setting that is left unset.
        own, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                **inputs,
                max_new_tokens=replies[0].room,
                do_sample=False,
                logits_processor=LogitsProcessorList([force]),
                stopping_criteria=StoppingCriteriaList([done]),
            )
        finally:
            model.generation_config = own
        if not runner.can_share(ids.shape[1] + replies[0].room):
            runner.settle()
        return first
