"""Two ways to feed prompts to a model: as a prefix tree, or as plain padded batches."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from transformers import DynamicCache

from cogex.extract.anatomy import Anatomy, plain_logits, sample_tokens
from cogex.extract.forward import Inputs, forward
from cogex.extract.packing import Indices, Tokens, batch_groups, build_tree, tree_groups

Path = Literal["tree", "batch", "single"]


@dataclass(frozen=True)
class Pass:
    #: Which of the given prompts this pass holds.
    members: list[int]
    inputs: Inputs
    #: For each member, its last tokens' positions in the pass. Index these from the end.
    paths: list[Indices]


class Runner(ABC):
    def __init__(self, anatomy: Anatomy, pass_tokens: int) -> None:
        self.anatomy = anatomy
        self.pass_tokens = pass_tokens
        self.device = anatomy.model.device

    def passes(self, prompts: Sequence[Tokens]) -> Iterator[Pass]:
        """Passes that cover every prompt once. Run each before asking for the next."""
        shared = [i for i, prompt in enumerate(prompts) if self.can_share(len(prompt))]
        for group in self._groups([prompts[i] for i in shared]):
            members = [shared[i] for i in group]
            yield Pass(members, *self.pack([prompts[i] for i in members]))
        for i in sorted(set(range(len(prompts))).difference(shared)):
            yield Pass([i], *pad([prompts[i]], self.device))
            self.settle()

    def can_share(self, length: int) -> bool:
        """Whether a sequence this long leaves the others in its pass unaffected."""
        return length <= (self.anatomy.limits.steady or length)

    def settle(self) -> None:
        """Undo the rotary scaling that a long sequence leaves behind, by running a short one."""
        model = self.anatomy.model
        plain_logits(model, torch.tensor([sample_tokens(model, 1)], device=self.device))

    @abstractmethod
    def pack(self, prompts: Sequence[Tokens]) -> tuple[Inputs, list[Indices]]:
        """The model's arguments for one pass over the prompts, and each prompt's path in it."""

    @abstractmethod
    def _groups(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]: ...


def pad(prompts: Sequence[Tokens], device: torch.device) -> tuple[Inputs, list[Indices]]:
    """A batch padded on the right, where no real token sees the padding or shifts position."""
    width = max(map(len, prompts))
    ids = torch.tensor([p + p[-1:] * (width - len(p)) for p in prompts], device=device)
    mask = torch.tensor([[1] * len(p) + [0] * (width - len(p)) for p in prompts], device=device)
    paths = [row * width + np.arange(len(prompt)) for row, prompt in enumerate(prompts)]
    return {"input_ids": ids, "attention_mask": mask, "use_cache": False}, paths


class BatchRunner(Runner):
    """With `pass_tokens` of 1, each prompt runs alone."""

    def pack(self, prompts: Sequence[Tokens]) -> tuple[Inputs, list[Indices]]:
        return pad(prompts, self.device)

    def _groups(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]:
        return batch_groups(prompts, self.pass_tokens)


@dataclass
class Canopy:
    """A tree's keys and values, as one sequence, and the position of each."""

    cache: DynamicCache
    positions: torch.Tensor

    def select(self, nodes: torch.Tensor) -> "Canopy":
        """A new canopy of these nodes."""
        cache = DynamicCache()
        for i, layer in enumerate(self.cache.layers):
            keys, values = layer.keys, layer.values  # type: ignore[union-attr]
            assert keys is not None
            assert values is not None
            at = nodes.to(keys.device)
            cache.update(keys.index_select(2, at), values.index_select(2, at), i)
        return Canopy(cache, self.positions[nodes])


class TreeRunner(Runner):
    """Runs prompts as one sequence in which each token sees only its ancestors.

    `trunk` is the opening that all prompts share. It runs once, and every pass reuses it.
    """

    def __init__(self, anatomy: Anatomy, pass_tokens: int, trunk: Tokens) -> None:
        super().__init__(anatomy, pass_tokens)
        self.trunk = trunk
        # Releases of transformers differ in what they call this argument.
        keywords = inspect.signature(anatomy.model.forward).parameters
        self._cache_keyword = "cache" if "cache" in keywords else "past_key_values"
        self._trunk = Canopy(DynamicCache(), torch.empty(0, dtype=torch.long, device=self.device))
        if trunk:
            inputs, paths, _ = self.graft(self._trunk, [trunk], 0)
            forward(anatomy, inputs, layers=[len(anatomy.blocks)], spans=[paths[0][-1:]])

    def canopy(self) -> Canopy:
        """A fresh canopy that holds the trunk."""
        return self._trunk.select(torch.arange(len(self.trunk), device=self.device))

    def pack(self, prompts: Sequence[Tokens]) -> tuple[Inputs, list[Indices]]:
        return self.graft(self.canopy(), prompts, len(self.trunk))[:2]

    def graft(
        self, canopy: Canopy, prompts: Sequence[Tokens], stem: int
    ) -> tuple[Inputs, list[Indices], torch.Tensor]:
        """Add prompts whose first `stem` tokens are the canopy's first nodes.

        Returns the model's arguments, the prompts' paths, and which nodes each new node sees.
        """
        tree = build_tree([prompt[stem:] for prompt in prompts])
        tokens, depths, ends = torch.from_numpy(np.stack([tree.tokens, tree.depths, tree.ends])).to(
            self.device
        )
        node = torch.arange(len(tokens), device=self.device)
        old = torch.arange(len(canopy.positions), device=self.device) < stem
        new = (node <= node[:, None]) & (node[:, None] < ends)
        visible = torch.cat([old.expand(len(node), -1), new], dim=1)
        return self.grow(canopy, tokens, depths + stem, visible), tree.paths, visible

    def grow(
        self, canopy: Canopy, tokens: torch.Tensor, positions: torch.Tensor, visible: torch.Tensor
    ) -> Inputs:
        """The arguments that add tokens to a canopy. `visible` is (new node, all nodes)."""
        canopy.positions = keys = torch.cat([canopy.positions, positions])
        dtype = self.anatomy.model.dtype
        masks = {}
        for kind, window in self.anatomy.limits.windows.items():
            seen = visible
            if window and kind == "chunked_attention":
                seen = seen & (positions[:, None] // window == keys // window)
            elif window:
                seen = seen & (keys > positions[:, None] - window)
            # Additive, since eager attention would add a boolean mask to the scores as 0 and 1.
            mask = torch.full(seen.shape, torch.finfo(dtype).min, dtype=dtype, device=self.device)
            masks[kind] = mask.masked_fill_(seen, 0)[None, None]
        return {
            "input_ids": tokens[None],
            "position_ids": positions[None],
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            self._cache_keyword: canopy.cache,
            "use_cache": True,
        }

    def _groups(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]:
        return tree_groups([prompt[len(self.trunk) :] for prompt in prompts], self.pass_tokens)
