"""Loading is inspect, plan and load, and each step goes only by what it is given."""

from dataclasses import FrozenInstanceError, replace
from itertools import count

import pytest
import torch
from support.tiny import token_ids, write_tiny
from transformers import LlamaForCausalLM

import offload
from offload.config import Options
from offload.engine.runtime import runtime_of
from offload.loading.inspection import inspect_model
from offload.loading.loader import load_model
from offload.loading.planning import Purpose, Workload, plan_load
from offload.memory import cyclic
from offload.storage.reader import Reader


def test_a_plan_leaves_its_inspection_as_it_was(tmp_path):
    write_tiny(tmp_path, max_position_embeddings=4096)
    inspection = inspect_model(tmp_path, Options(gpu=0))
    plain = plan_load(inspection)
    other = plan_load(inspection, Purpose.LOAD, Workload(2000, torch.float64))
    again = plan_load(inspection)
    assert (other.needs.context, other.dtype) == (2032, torch.float64)
    assert (again.needs.least, again.dtype) == (plain.needs.least, plain.dtype)
    assert plain.needs.least < other.needs.least
    assert load_model(other).dtype is torch.float64
    for value, name in ((inspection, "context"), (plain, "dtype")):
        with pytest.raises(FrozenInstanceError):
            setattr(value, name, None)


def test_a_first_pass_waits_for_the_weights_that_loading_left_to_it(llama, reference, monkeypatch):
    monkeypatch.setattr(cyclic, "_RATE_SECONDS", 0)
    # So small a model may have been read before its rate is taken.
    read = count()
    monkeypatch.setattr(Reader, "bytes_read", property(lambda _: next(read)))
    plan = plan_load(inspect_model(llama, Options(gpu=0, dtype="float32")))
    model = load_model(replace(plan, first_pass_seconds=1e9))
    stream = runtime_of(model).parts.stream
    assert stream.ready_bytes() < stream.kept_bytes
    torch.testing.assert_close(model(token_ids()).logits, reference(token_ids()).logits)


def test_a_model_gets_the_budget_of_its_plan(llama):
    plan = plan_load(inspect_model(llama, Options(gpu=0), covers_process=True))
    model = load_model(plan)
    assert offload.stats(model).budget_bytes == plan.budget.limit
    assert runtime_of(model).parts.needs.least == plan.needs.least


@pytest.mark.parametrize(
    ("function", "options", "builds"),
    [
        ("load", {}, 1),
        ("plan", {}, 1),
        ("load", {"draft": "ngram"}, 1),
        ("load", {"quantize": "q8_0"}, 2),
    ],
)
def test_a_model_is_built_no_more_often_than_it_must_be(llama, function, options, builds):
    class Counted(LlamaForCausalLM):
        count = 0

        @classmethod
        def from_pretrained(cls, *arguments, **keywords):
            cls.count += 1
            return super().from_pretrained(*arguments, **keywords)

    getattr(offload, function)(llama, gpu=0, model_class=Counted, **options)
    assert Counted.count == builds
