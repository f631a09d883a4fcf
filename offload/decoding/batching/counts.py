"""The figures that a batch keeps for the server's metrics."""

from dataclasses import dataclass


@dataclass
class Counts:
    """What a batcher has done so far."""

    passes: int = 0
    prompt_tokens: int = 0  # those that were computed, and not cached
    cached_tokens: int = 0
    answer_tokens: int = 0
    pauses: int = 0
    largest_batch: int = 0
    decode_tokens: int = 0  # those of steps in which no prompt was read
    decode_seconds: float = 0
    draft_tokens: int = 0  # those that passes verified
    accepted_tokens: int = 0  # the draft tokens that were right, each of which saved a pass
