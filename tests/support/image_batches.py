"""A vision-language model in a batch, checked against the same one in transformers."""

import torch
from support.batches import Recorder, finish, tokens
from support.tiny import relative_error
from support.vision import (
    said,
    their_inputs,
    their_logits,
)

from offload import api
from offload.cli.chat_flags import ChatFlags
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Request
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load


class Bench:
    """A model in a batch, beside the same one in transformers."""

    def __init__(self, path, pair, chunk=24, reusing=None, **options):
        self.reference, self.processor = pair
        inspection = inspect_model(path, Options(dtype=torch.float32, **options))
        self.template, plan = ChatFlags().template(inspection), plan_load(inspection)
        costs = plan.pass_seconds()
        costs.chunk = lambda: chunk
        self.model = api.start(plan)
        self.batcher = Batcher(self.model, costs, inspection.context, 8, reusing)

    def answer(self, *turns, script=None):
        """Answers these turns together, and checks their tokens and logits."""
        requests = []
        for seed, pieces in enumerate(turns):
            prompt = self.template.chat_prompt([said(*pieces)])
            own = Recorder(script or [each + 40 for each in tokens(6, seed)])
            requests.append(Request(list(prompt.ids), len(own.script), own, images=prompt.images))
        for request, pieces in zip(finish(self.batcher, *requests), turns, strict=True):
            answerer, inputs = request.answerer, their_inputs(self.processor, *pieces)
            assert answerer.ending.reason == "length", answerer.ending
            assert request.ids[: -request.answered] == inputs["input_ids"][0].tolist()
            expected = their_logits(self.reference, inputs, answerer.script)
            assert relative_error(torch.stack(answerer.logits), expected) < 1e-4
        return [each.answerer.ending for each in requests]
