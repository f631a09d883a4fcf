"""Nucleus sampling without sorting the whole vocabulary."""

import torch
from transformers import LogitsProcessorList, TopPLogitsWarper


class _TopP(TopPLogitsWarper):
    """Tokens whose probabilities are each under (1 - top_p) / vocabulary cannot reach 1 - top_p
    together, so all of them go. Only the others are sorted."""

    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.is_cpu or self.min_tokens_to_keep > 1:
            return super().__call__(input_ids, scores)
        dropped, out = 1 - self.top_p, torch.full_like(scores, self.filter_value)
        for own, probabilities, target in zip(scores, scores.softmax(-1), out, strict=True):
            is_likely = probabilities > dropped / (2 * len(own))
            if not len(likely := is_likely.nonzero()[:, 0]):  # the scores are not numbers
                return super().__call__(input_ids, scores)
            order = likely[own[likely].sort(stable=True).indices]
            rest = probabilities.masked_fill(is_likely, 0).sum(dtype=torch.float64)
            is_kept = (probabilities[order].double().cumsum(0) + rest).to(scores.dtype) > dropped
            is_kept[-1] = True
            kept = order[is_kept]
            target[kept] = own[kept]
        return out


def quicken(processors: LogitsProcessorList) -> LogitsProcessorList:
    for place, each in enumerate(processors):
        if type(each) is TopPLogitsWarper:
            processors[place] = _TopP(each.top_p, each.filter_value, each.min_tokens_to_keep)
    return processors
