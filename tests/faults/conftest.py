import functools

import pytest
from support.workloads import DECODING, Trainee, decoding

from offload.memory import pages


@pytest.fixture(params=DECODING)
def workload(request):
    return decoding(request.param, request.getfixturevalue)


@pytest.fixture
def new_trainee(llama, page_room, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 16384)
    page_room(0)
    return functools.partial(Trainee, llama)
