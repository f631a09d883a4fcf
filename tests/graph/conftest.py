import pytest

from offload.graph.executor import Executor
from offload.graph.steps import LookUp


@pytest.fixture
def host_steps(monkeypatch):
    """Lists the steps of real tokens that the host runs, but for rows of the embedding."""
    steps, deliver = [], Executor.deliver

    def note(executor, step, result):
        if executor._has_weights and type(step) is not LookUp:
            steps.append(step)
        deliver(executor, step, result)

    monkeypatch.setattr(Executor, "deliver", note)
    return steps
