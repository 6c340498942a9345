"""Run a model without some of its blocks. No weight or list of modules is ever changed."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import DynamicCache

from cogex.extract.anatomy import Anatomy, block_input, hooked, sample_tokens
from cogex.extract.forward import Inputs, forward
from cogex.extract.packing import Indices
from cogex.extract.precision import TOLERANCE, in_float32, relative_errors
from cogex.extract.runners import pad
from cogex.schemas.drops import Span, spell_span
from cogex.schemas.errors import ModelError


@contextlib.contextmanager
def bypassed(anatomy: Anatomy, first: int, last: int) -> Iterator[None]:
    """Pass on the input of block `first` as the output of block `last`.

    The blocks between still run, to no effect, so a key-value cache keeps its numbering.
    """
    entered: list[torch.Tensor] = []

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        entered.append(block_input(args, kwargs).clone())

    def leave(_: nn.Module, __: tuple[Any, ...], output: Any) -> Any:
        state = entered.pop()
        return state if isinstance(output, torch.Tensor) else (state, *output[1:])

    with hooked() as handles:
        handles.append(anatomy.blocks[first - 1].register_forward_pre_hook(enter, with_kwargs=True))
        handles.append(anatomy.blocks[last - 1].register_forward_hook(leave))
        yield


class Replay:
    """One pass of the whole model, which can be resumed after any run of blocks.

    Args:
        inputs: a pass that starts from an empty cache, or from none.
        at: the positions whose logits are wanted.
        spans: the runs that `without` will be asked for.
    """

    def __init__(self, anatomy: Anatomy, inputs: Inputs, at: Indices, spans: Sequence[Span]):
        self._anatomy, self._inputs, self._at = anatomy, inputs, at
        self._entering: dict[int, torch.Tensor] = {}
        #: How many values each block returns after its state, or None for a bare tensor.
        self._extras: dict[nn.Module, int | None] = {}

        def enter(first: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._entering[first] = block_input(args, kwargs).clone()

        def leave(block: nn.Module, _: tuple[Any, ...], output: Any) -> None:
            self._extras[block] = None if isinstance(output, torch.Tensor) else len(output) - 1

        with hooked() as handles:
            for first in {first for first, _ in spans}:
                block, hook = anatomy.blocks[first - 1], functools.partial(enter, first)
                handles.append(block.register_forward_pre_hook(hook, with_kwargs=True))
            handles += [block.register_forward_hook(leave) for block in anatomy.blocks]
            layers = range(len(anatomy.blocks) + 1)
            whole = forward(anatomy, inputs, layers=layers, spans=list(at[:, None]), logits_at=at)
        assert whole.states is not None
        assert whole.logits is not None
        #: The whole model's (layer, position, feature) and (position, token).
        self.states, self.logits = whole.states, whole.logits

    def without(self, first: int, last: int) -> torch.Tensor:
        """The logits with these blocks skipped. Only the blocks above them run."""
        state = self._entering[first].clone()

        def stand_in(extras: int | None, *_: object, **__: object) -> Any:
            return state if extras is None else (state, *[None] * extras)

        inputs = {
            name: DynamicCache() if isinstance(value, DynamicCache) else value
            for name, value in self._inputs.items()
        }
        # Accelerate and users may have set a `forward` of their own on a block.
        own = {block: vars(block).get("forward") for block in self._anatomy.blocks[:last]}
        try:
            for block in own:
                vars(block)["forward"] = functools.partial(stand_in, self._extras[block])
            logits = forward(self._anatomy, inputs, logits_at=self._at).logits
        finally:
            for block, method in own.items():
                vars(block).pop("forward", None)
                if method is not None:
                    vars(block)["forward"] = method
        assert logits is not None
        return logits


def prove_skipping(anatomy: Anatomy, spans: Sequence[Span]) -> None:
    """Refuse a model whose blocks hand on more than their states, such as shared keys.

    If they do, a pass in which the skipped blocks run to no effect differs from one in which
    they do not run, and neither is the model without them.
    """
    model = anatomy.model
    inputs, (at,) = pad([sample_tokens(model, 6)], model.device)
    with in_float32(model):
        replay = Replay(anatomy, inputs, at, spans)
        for span in spans:
            with bypassed(anatomy, *span):
                expected = forward(anatomy, inputs, logits_at=at).logits
            assert expected is not None
            cause = None
            try:
                error = float(relative_errors(replay.without(*span), expected).max())
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # A block that misses its neighbour can fail in any way.
                error, cause = np.inf, failure
            if error > TOLERANCE:
                raise ModelError(
                    f"cogex cannot prove that it skips block {spell_span(*span)} of "
                    f"{type(model).__name__} rightly, so it will not: its blocks hand on more "
                    "than their states. docs/ablate.md lists the families that work."
                ) from cause
