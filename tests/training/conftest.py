import pytest

from offload.memory.paging import pager
from offload.training import logits


@pytest.fixture(autouse=True, scope="module")
def small_pages():
    """A tiny model then has several pages to a matrix, and its loss has several slices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pager, "PAGE_BYTES", 16384)
        patch.setattr(logits, "SLICE_BYTES", 4096)
        patch.setattr(logits, "LEAST_SLICE_ROWS", 128)
        yield
