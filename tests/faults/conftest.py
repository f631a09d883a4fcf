import functools

import pytest
from support.workloads import DECODING, Trainee, decoding

from offload.memory.paging import pager


@pytest.fixture(params=DECODING)
def workload(request):
    return decoding(request.param, request.getfixturevalue)


@pytest.fixture
def new_trainee(llama, page_room, monkeypatch):
    monkeypatch.setattr(pager, "PAGE_BYTES", 16384)
    page_room(0)
    return functools.partial(Trainee, llama)
