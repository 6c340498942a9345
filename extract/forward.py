"""One forward pass that keeps only the states and logits asked for."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from cogex.extract.anatomy import Anatomy, block_input, block_output, hooked
from cogex.extract.packing import Indices
from cogex.extract.transfer import upload

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Reading:
    #: (layer, span, feature), in float32; None if no layers were asked for.
    states: torch.Tensor | None
    #: (position, token), in float32; None if no logits were asked for.
    logits: torch.Tensor | None

    @staticmethod
    def joined(readings: Sequence["Reading"]) -> "Reading":
        states = [reading.states for reading in readings if reading.states is not None]
        logits = [reading.logits for reading in readings if reading.logits is not None]
        return Reading(
            torch.cat(states, 1) if states else None, torch.cat(logits) if logits else None
        )


class _Enough(Exception):
    """Ends a pass after the deepest layer that is wanted."""


def forward(
    anatomy: Anatomy,
    inputs: Inputs,
    *,
    layers: Sequence[int] = (),
    spans: Sequence[Indices] = (),
    logits_at: Indices | None = None,
) -> Reading:
    """Run the model. Positions count through the flattened batch; a span's states are averaged.

    Layer 0 is the first block's input and layer i the output of block i. Without `logits_at`
    the pass ends at the deepest layer, so the head never runs. Nothing here waits for a GPU.
    """
    device = anatomy.model.device
    kept: list[torch.Tensor] = []
    if layers:
        index, weights = (upload(x, device) for x in _pooling(spans))

    def keep(state: torch.Tensor) -> None:
        rows = state.flatten(0, 1)[index.to(state.device)].to(device, torch.float32)
        kept.append((rows * weights).sum(1))
        if logits_at is None and len(kept) == len(layers):
            raise _Enough

    def narrow(_: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        return (args[0].flatten(0, 1)[wanted.to(args[0].device)][None],)

    logits = None
    with hooked() as handles, contextlib.suppress(_Enough):
        for layer in layers:
            block = anatomy.blocks[max(layer - 1, 0)]
            handles.append(
                block.register_forward_hook(lambda _, __, output: keep(block_output(output)))
                if layer
                else block.register_forward_pre_hook(
                    lambda _, args, kwargs: keep(block_input(args, kwargs)), with_kwargs=True
                )
            )
        if logits_at is not None:
            wanted = upload(logits_at, device)
            handles.append(anatomy.head.register_forward_pre_hook(narrow))
        logits = anatomy.model(**inputs, return_dict=True).logits[0].float()
    return Reading(torch.stack(kept) if layers else None, logits)


def _pooling(spans: Sequence[Indices]) -> tuple[Indices, np.ndarray[Any, np.dtype[np.float32]]]:
    """Spans as one padded index, (span, token), and weights that average each."""
    longest = max(map(len, spans))
    index = np.empty((len(spans), longest), np.int64)
    weights = np.zeros((len(spans), longest, 1), np.float32)
    for i, span in enumerate(spans):
        index[i] = span[-1]
        index[i, : len(span)] = span
        weights[i, : len(span)] = 1 / len(span)
    return index, weights
