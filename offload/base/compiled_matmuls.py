"""Bounds the memory that torch keeps for the matmuls that it has compiled on a CPU."""

import os

_SHAPES = 128


def keep_few_compiled_matmuls() -> None:
    """oneDNN and torch each keep the code of the last 1,024 shapes of bfloat16 matmul, at over half
    a megabyte each, so batches of ever new lengths would use up a budget. Both read their limit at
    the process's first such matmul."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_SHAPES))
