import pytest

from offload.memory import pages
from offload.training import logits


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """A tiny model then has several pages to a matrix, and its loss has several slices."""
    monkeypatch.setattr(pages, "PAGE_BYTES", 8192)
    monkeypatch.setattr(logits, "SLICE_BYTES", 4096)
    monkeypatch.setattr(logits, "_LEAST_SLICE", 64)
