"""The output head: what turns a last-layer state into logits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class FinalNorm:
    kind: Literal["rms", "layer", "none"]
    weight: Floats
    bias: Floats
    epsilon: float = 0.0

    def __call__(self, states: Floats) -> Floats:
        """(..., feature) to (..., feature)."""
        x = states.astype(np.float64)
        if self.kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        if self.kind != "none":
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return (x * self.weight + self.bias).astype(np.float32)


@dataclass(frozen=True)
class OutputHead:
    """logits = cap(scale * (norm(state) @ weight.T + bias)), where cap(z) = c * tanh(z / c)."""

    norm: FinalNorm
    weight: Floats
    bias: Floats
    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, states: Floats) -> Floats:
        """(..., feature) to (..., token)."""
        logits: Floats = self.norm(states) @ self.weight.T
        logits += self.bias
        logits *= self.scale
        return logits if self.softcap is None else self.softcap * np.tanh(logits / self.softcap)
