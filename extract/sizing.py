"""How much work goes into one pass, and into one batch of replies, on each kind of device."""

import torch

from cogex.extract.anatomy import Anatomy

#: Matrix products gain little past this, and the rest of a block falls out of the CPU's caches.
CPU_PASS_TOKENS = 1024

_REPLIES = 256
_CPU_REPLY_BYTES = 2**31


def _card_bytes(anatomy: Anatomy) -> int | None:
    device = anatomy.model.device
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def usual_pass_tokens(anatomy: Anatomy) -> int:
    """On CUDA, the check's float32 keys and values take at most an eighth of the card."""
    if (memory := _card_bytes(anatomy)) is None:
        return CPU_PASS_TOKENS
    fitting = memory // 8 // (4 * anatomy.cached_values)
    return next((size for size in (4096, 2048, 1024) if size <= fitting), 512)


def batch_limits(anatomy: Anatomy, pass_tokens: int) -> tuple[int, int]:
    """The most replies in a batch, and the most tokens in all. Both shrink with the pass.

    Their keys and values take at most a quarter of a card, or 2 GiB of other memory.
    """
    memory = _card_bytes(anatomy)
    budget = _CPU_REPLY_BYTES if memory is None else memory // 4
    tokens = budget // (anatomy.model.dtype.itemsize * anatomy.cached_values)
    usual = usual_pass_tokens(anatomy)
    return max(_REPLIES * pass_tokens // usual, 1), tokens * pass_tokens // usual
