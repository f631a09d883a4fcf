import pytest
import torch
from support.drafts import price_passes, write_blurred

import offload


@pytest.fixture(scope="session")
def draft(llama, tmp_path_factory):
    return write_blurred(llama, tmp_path_factory.mktemp("draft") / "model")


@pytest.fixture
def model(llama, draft, monkeypatch):
    price_passes(monkeypatch)
    return offload.load(llama, draft=draft, dtype=torch.float32)
