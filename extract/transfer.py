"""Copies to and from a device that do not make the host wait for a GPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """Starts one copy into pinned memory. Any thread may wait for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> NDArray[np.float32]:
        if self._done is not None:
            self._done.synchronize()
        return self._values.numpy()
