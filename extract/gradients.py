"""The gradient of a loss at every layer (the paper's Claim C.5)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from cogex.extract.anatomy import Anatomy, block_input, block_output, hooked
from cogex.extract.forward import Inputs, forward


def layer_gradients(anatomy: Anatomy, inputs: Inputs, targets: Sequence[int]) -> torch.Tensor:
    """(layer, feature): the gradient at one prompt's last token, in float64.

    The loss is -log P(the next token is one of `targets`). No parameter gets a gradient.
    """
    states: list[torch.Tensor] = []

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The graph starts here, so a frozen model works too.
        states.append(block_input(args, kwargs).detach().requires_grad_())
        state = states[0].clone()
        return ((state, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": state})

    def leave(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        # The next block gets a copy, in case it works in place.
        states.append(block_output(output))
        state = states[-1].clone()
        return state if isinstance(output, torch.Tensor) else (state, *output[1:])

    with torch.enable_grad(), hooked() as handles:
        handles.append(anatomy.blocks[0].register_forward_pre_hook(enter, with_kwargs=True))
        handles += [block.register_forward_hook(leave) for block in anatomy.blocks]
        last = np.array([inputs["input_ids"].shape[1] - 1])
        logits = forward(anatomy, inputs, logits_at=last).logits
        assert logits is not None
        loss = -logits[0].cpu().double().log_softmax(0)[list(targets)].logsumexp(0)
        gradients = torch.autograd.grad(loss, states)
    return torch.stack([gradient[0, -1].cpu().double() for gradient in gradients])
