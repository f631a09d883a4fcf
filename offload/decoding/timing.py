"""Times the tokens of `generate`."""

import itertools
import time
from collections.abc import Callable
from typing import Any


def without_gradients(model: Any) -> Any:
    """Returns a context without autograd. Inference mode is quicker, but drops the version counters
    that let matmuls on a GPU share one copy of their input."""
    import torch  # not above: llama.cpp's benchmark worker must not pay for it

    return torch.inference_mode() if model.device.type == "cpu" else torch.no_grad()


class TokenClock:
    """A streamer for one sequence that notes each new token and when it came."""

    def __init__(self, on_token: Callable[[], object] | None = None) -> None:
        self.token_ids: list[int] = []
        self._on_token = on_token
        self._times = [time.perf_counter()]
        self._has_seen_prompt = False

    def put(self, tokens: Any) -> None:
        if self._has_seen_prompt:
            self._times.append(time.perf_counter())
            self.token_ids += tokens.flatten().tolist()
            if self._on_token:
                self._on_token()
        self._has_seen_prompt = True

    def end(self) -> None:
        """`generate` calls this, but does not say why the answer ended."""

    @property
    def first_token_seconds(self) -> float:
        return self._times[1] - self._times[0]

    @property
    def step_seconds(self) -> list[float]:
        """The seconds that each token after the first took."""
        return [end - start for start, end in itertools.pairwise(self._times[1:])]

    @property
    def decode_seconds(self) -> float:
        return self._times[-1] - self._times[1]

    @property
    def tokens_per_second(self) -> float | None:
        """The rate after the first token, or None if there was only one."""
        return (len(self.token_ids) - 1) / self.decode_seconds if self.decode_seconds else None
