"""Each way in which a model uses the drive, small enough to run many times."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from support.drafts import price_passes
from support.tiny import token_ids
from support.training import batch

import offload

DECODING = ("dense", "experts", "sheets", "neurons", "draft")


class Workload(NamedTuple):
    load: Callable
    run: Callable  # takes the model, and gives a tensor that is always the same


def decoding(name, fixture):
    """`fixture` gives one by its name."""
    fixture("streaming")
    folder, options, copies = fixture("llama"), {"dtype": torch.float32}, 2
    if name == "experts":
        fixture("slots")(5)
        folder = fixture("mixture")[0]
    elif name == "sheets":
        copies = 8  # more sheets than the pager's ring holds
        fixture("in_kv_blocks")(50)
        fixture("page_room")(0)
    elif name == "neurons":
        options |= {"profile": fixture("profile"), "sparsity": 0.5}
    elif name == "draft":
        price_passes(fixture("monkeypatch"))
        options["draft"] = "ngram"
    return Workload(
        lambda **more: offload.load(folder, **options | more), partial(_copy_the_prompt, copies)
    )


def _copy_the_prompt(copies, model):
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda _, text: [int(text[-6])]
    return torch.cat(model.generate(token_ids(1, 6).repeat(1, copies), **options).logits)


def is_same(ours, expected):
    return torch.allclose(ours, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


class Trainee:
    """Full fine-tuning, with all of its state on the drive."""

    STEPS = 2

    def __init__(self, folder, **options):
        self.model = offload.load(folder, train=True, dtype=torch.float32, **options)
        self.optimizer = offload.AdamW(self.model, lr=1e-2, eps=1e-4)

    def finish(self):
        """Goes on from the last whole step, and gives the weights."""
        while self.steps < self.STEPS:
            self.optimizer.zero_grad()
            self.model(**batch(self.steps)).loss.backward()
            self.optimizer.step()
        return torch.cat([(each.detach() + 0).flatten() for each in self.model.parameters()])

    @property
    def steps(self):
        return max((int(each["step"]) for each in self.optimizer.state.values()), default=0)
