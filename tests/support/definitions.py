"""What the kernels compute, in plain torch."""

import torch
from torch.nn import functional


def by_definition(query, keys, values, mask, sinks, scoring):
    group = query.shape[1] // keys.shape[1]
    keys, values = (each.double().repeat_interleave(group, 1) for each in (keys, values))
    scores = query.double() @ keys.mT * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    if scoring.is_causal:
        scores = scores.where(torch.ones_like(scores).tril().bool(), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1).nan_to_num()[..., : keys.shape[2]]
    return (weights @ values).transpose(1, 2)


def rounded(x, group):
    """To 8 bits, as documented."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % group)).view(len(x), -1, group)
    largest = groups.abs().amax(2, keepdim=True)
    codes = (groups.double() * (127 / largest)).round()
    return (codes * largest / 127).flatten(1)[:, : x.shape[1]]


def halves(function):
    return lambda values: function(*values.chunk(2, -1))


def clamped(values):
    gate, up = values[..., ::2].clamp(max=0.7), values[..., 1::2].clamp(-0.7, 0.7)
    return gate * torch.sigmoid(1.3 * gate) * (up + 1)


GATES = [
    (halves(lambda gate, up: functional.silu(gate) * up), True),
    (halves(lambda gate, up: functional.gelu(gate, approximate="tanh") * up), True),
    (halves(lambda gate, up: functional.silu(gate).clamp(max=0.7) * up.clamp(-0.7, 0.7)), True),
    (halves(lambda gate, up: gate.relu() * up), True),
    (clamped, True),
    (lambda values: values.relu().square(), False),
]
