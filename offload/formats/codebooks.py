"""The tables of vectors that the IQ types index. They come from the `gguf` package."""

from functools import cache

import torch

WITH_CODEBOOK = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def codebook(name: str) -> torch.Tensor:
    """Returns int8 [entries, 4 or 8] for the quant type of that name."""
    import gguf  # only a model with such weights pays for the import

    owner = getattr(gguf.quants, name)
    owner.init_grid()
    with torch.inference_mode(False):
        return torch.from_numpy(owner.grid.reshape(owner.grid_shape).astype("int8"))
