"""Compares offload with transformers on one causal LM type, and says how that ended."""

import traceback
from enum import StrEnum
from typing import NamedTuple

import pytest
import torch
from support import pressure
from support.architectures import text
from support.causal_lms import UNRUNNABLE, write_causal_lm
from support.tiny import relative_error

import offload
from offload.base.errors import BudgetError, one_line

TOLERANCE = 1e-4  # of the largest logit
_FORCED_KV_BLOCKS_BYTES = 10**6  # The least budget is for a cache that is left where it fits.
_PADDING = 5  # what is computed there is arbitrary
_PROMPT, _ANSWER = 21, 8  # decoding passes the end of a sliding window


class Outcome(StrEnum):
    MATCH = "match"
    REFUSED = "refused"
    CRASHED = "crashed"
    WRONG = "silently wrong"
    UNRUNNABLE = "transformers cannot run it"
    UNTESTED = "untested"  # the fault is this comparison's own


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""
    error: float | None = None
    is_fused: bool = False  # some of it, while decoding


def _forward(model):
    logits = model(**text()).logits
    return torch.cat([logits[0], logits[1, _PADDING:]])


def _generate(model, batch):
    prompt = {name: each[:batch, :_PROMPT] for name, each in text().items()}
    lengths = {"min_new_tokens": _ANSWER, "max_new_tokens": _ANSWER}
    output = model.generate(
        **prompt, **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(output.logits)


_CALLS = {
    "forward": _forward,
    "generate": lambda model: _generate(model, 1),
    "generate with padding": lambda model: _generate(model, 2),
}


@torch.no_grad()
def compare(folder, model_type):
    try:
        model_class = write_causal_lm(folder, model_type)
        expected, failures = _answers(model_class.from_pretrained(folder, dtype=torch.float32))
    except Exception as error:
        expected, failures = {}, [_describe(error)]
    if reason := UNRUNNABLE.get(model_type) if not expected else None:
        return Verdict(Outcome.UNRUNNABLE, f"{reason} ({failures[0]})")
    if not expected:
        return Verdict(Outcome.UNTESTED, failures[0])
    trial = _Trial(folder, expected)
    try:
        trial.run()
    except offload.OffloadError as error:
        return Verdict(Outcome.REFUSED, f"{trial.stage}: {error}")
    except Exception as error:
        return Verdict(Outcome.CRASHED, f"{trial.stage}: {_describe(error)}")
    worst = max(trial.errors.values())
    if wrong := [f"{n} by {each:.2g}" for n, each in trial.errors.items() if not each < TOLERANCE]:
        return Verdict(Outcome.WRONG, "; ".join(wrong), worst)
    if not trial.streamed_bytes:
        return Verdict(Outcome.UNTESTED, "no weight was streamed")
    return Verdict(Outcome.MATCH, "; ".join(failures), worst, trial.is_fused)


def _answers(reference):
    """Those that transformers gives, and why it does not give the others."""
    answers, failures = {}, []
    for name, call in _CALLS.items():
        try:
            logits = call(reference)
            if not (logits.isfinite().all() and logits.std() > 0):
                raise ValueError("The logits are constant or not finite.")
            answers[name] = logits
        except Exception as error:
            failures.append(f"transformers fails in {name}: {_describe(error)}")
    return answers, failures


class _Trial:
    def __init__(self, folder, expected):
        self._folder, self._expected = folder, expected
        self.stage, self.errors, self.streamed_bytes, self.is_fused = "loading", {}, 0, False

    def run(self):
        model = self._load(ram=None)
        self._check(model, "resident", _CALLS)
        self.is_fused = bool(offload.stats(model).fusion.fused)
        offload.close(model)
        with pytest.MonkeyPatch.context() as patch:
            pressure.stream_weights(patch)
            pressure.hold_experts(patch, 5)
            pressure.split_prompts(patch)
            model = self._load(self._least_budget() + _FORCED_KV_BLOCKS_BYTES)
            self._check(model, "streamed", ["forward"])
            before = offload.stats(model).bytes_read
            self._check(model, "streamed", ["generate"])
            pressure.shrink_kv_blocks(patch)
            pressure.send_to_kv_blocks(patch)
            self._check(model, "streamed, in sheets", ["forward", "generate with padding"])
            self.streamed_bytes = offload.stats(model).bytes_read - before
            offload.close(model)

    def _load(self, ram):
        self.stage = "loading"
        return offload.load(self._folder, dtype=torch.float32, gpu=0, ram=ram)

    def _least_budget(self):
        """For the forward pass, which has more tokens than the model's own least promises."""
        with pytest.raises(BudgetError) as refusal:
            self._load(ram="1MB")
        least = refusal.value.least_bytes
        while True:
            model = self._load(least)
            try:
                _forward(model)
                return least
            except BudgetError as error:
                if error.least_bytes <= least:
                    raise
                least = error.least_bytes
            finally:
                offload.close(model)

    def _check(self, model, setting, names):
        for name in filter(self._expected.__contains__, names):
            self.stage = f"{name}, {setting}"
            ours, expected = _CALLS[name](model), self._expected[name]
            is_alike = ours.shape == expected.shape
            self.errors[self.stage] = relative_error(ours, expected) if is_alike else float("inf")


def _describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return f"{type(error).__name__} at {place}: {one_line(error.__cause__ or error)}"
