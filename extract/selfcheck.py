"""Choose the fastest way of running a model that gives each prompt's own states.

Some architectures ignore a mask or positions without an error, so each way is tried on the loaded
model, as deep and as wide as the job will go, against prompts run alone.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cogex.extract.anatomy import Anatomy, block_output, sample_tokens
from cogex.extract.forward import Inputs, forward
from cogex.extract.packing import Indices, Tokens
from cogex.extract.precision import TOLERANCE, in_float32, relative_errors
from cogex.extract.rows import Rows
from cogex.extract.runners import BatchRunner, Path, Runner, TreeRunner, pad

log = logging.getLogger(__name__)

_STEM = 3
_TAIL = 4
#: Some models' late layers magnify float32's rounding past the tolerance, as Pythia's do. A layer
#: may then be off by this many times the rounding measured up to it, within a ceiling.
_NOISE_MARGIN = 20
_NOISIEST = 1e-2


@dataclass(frozen=True)
class Reach:
    """How far a job takes a model."""

    #: The most tokens in one sequence.
    depth: int
    #: The most nodes in one tree.
    extent: int
    #: The opening that all prompts share, and of which no state or logit is read.
    trunk: Tokens
    #: Whether replies grow from the prompts.
    replies: bool = False


def choose_path(anatomy: Anatomy, reach: Reach) -> Path:
    depth = max(min(reach.depth, anatomy.limits.steady or reach.depth), _STEM + _TAIL)
    tokens = sample_tokens(anatomy.model, depth + 2 * _TAIL)
    stem = tokens[:_STEM]
    # Short prompts that sort to either side of the long one, so that one of them comes after it.
    low, middle, high = sorted(set(tokens))[:3]
    prompts = [
        [*stem, low, *tokens[-_TAIL:-1]],
        [*stem, middle, *tokens[_STEM : depth - 1]],
        [*stem, high, *tokens[-2 * _TAIL : -_TAIL - 1]],
    ]
    device = anatomy.model.device

    def tree() -> torch.Tensor:
        runner = TreeRunner(anatomy, 0, stem)
        filler = max(reach.extent - depth - _STEM, 0)
        if not reach.replies:
            return _states(anatomy, *runner.pack(prompts, filler))
        # Each prompt's last token is added as a reply's would be.
        inputs, paths = runner.pack([prompt[:-1] for prompt in prompts], filler)
        earlier = _states(anatomy, inputs, paths, _TAIL - 1)
        rows = Rows(runner, [len(prompt) - 1 for prompt in prompts], 1)
        rows.fill(inputs, paths)
        step = rows.extend(torch.tensor([prompt[-1] for prompt in prompts], device=device))
        last = _states(anatomy, step, list(np.arange(len(prompts))[:, None]), 1)
        return torch.cat([earlier, last], dim=1)

    def batch() -> torch.Tensor:
        return _states(anatomy, *pad(prompts, device))

    def alone() -> torch.Tensor:
        each = [_states(anatomy, *pad([prompt], device)) for prompt in prompts]
        return torch.stack(each, dim=2).flatten(1, 2)

    @functools.cache
    def allowance() -> torch.Tensor:
        with _nudged(anatomy):
            noise = relative_errors(alone(), expected).amax(1).cummax(0).values
        return (_NOISE_MARGIN * noise).clamp(TOLERANCE, _NOISIEST)

    def find_fault(run: Callable[[], torch.Tensor]) -> str | None:
        try:
            errors = relative_errors(run(), expected).amax(1)
        except Exception as failure:  # Architectures refuse a tree in every possible way.
            if is_out_of_memory(failure):
                raise
            log.debug("A way of packing prompts failed its check.", exc_info=True)
            return f"it raised {type(failure).__name__}"
        worst = float(errors.max())
        if worst <= TOLERANCE or (worst <= _NOISIEST and (errors <= allowance()).all()):
            return None
        return f"its states were off by {worst:.1e}"

    with in_float32(anatomy.model):
        expected = alone()
        if not (fault := find_fault(tree)):
            return "tree"
        path: Path = "single" if find_fault(batch) else "batch"
    how = "plain batches" if path == "batch" else "one prompt at a time"
    log.info(f"This model fails the prefix-tree check ({fault}), so it runs slower, on {how}.")
    return path


def is_out_of_memory(error: Exception) -> bool:
    """MPS, and some CUDA calls, say so only in a plain error's text."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def make_runner(anatomy: Anatomy, path: Path, pass_tokens: int, reach: Reach) -> Runner:
    if path == "tree":
        return TreeRunner(anatomy, pass_tokens, reach.trunk[: anatomy.limits.steady])
    return BatchRunner(anatomy, pass_tokens if path == "batch" else 1)


def _states(
    anatomy: Anatomy, inputs: Inputs, paths: Sequence[Indices], count: int = _TAIL
) -> torch.Tensor:
    """Every layer's states at the last few tokens: each prompt's earliest, then each one's next."""
    spans = list(np.stack([path[-count:] for path in paths], axis=1).reshape(-1, 1))
    states = forward(anatomy, inputs, layers=range(len(anatomy.blocks) + 1), spans=spans).states
    assert states is not None
    return states


@contextlib.contextmanager
def _nudged(anatomy: Anatomy) -> Iterator[None]:
    """Change the last bits of the first block's output, to see what rounding alone can do."""

    def nudge(_: object, __: object, output: object) -> None:
        state = block_output(output)
        state[..., ::2] *= 1 + 2**-22

    with anatomy.blocks[0].register_forward_hook(nudge):
        yield
