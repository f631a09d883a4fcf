"""Mamba's scan, which transformers always starts from a zero state, against whole passes."""

import copy

import pytest
import torch
from support.hybrids import FORGETFUL, write_hybrid
from support.tiny import relative_error, token_ids
from support.versions import CACHE, skip_unless_recent

from offload.activations.context import continues_states
from offload.integrations.forgetful_scans import continuing_substitutes
from offload.kernels.isa import choose_isa
from offload.layers.recurrent import OwnRecurrence

IDS = token_ids(2, 40)


def remembering(folder, name):
    """Returns a model whose states decay slowly, and decide much of its logits."""
    skip_unless_recent("its scans are written otherwise")
    model = write_hybrid(folder, name).requires_grad_(False)
    for key, each in model.named_parameters():
        if "x_proj" in key or "conv1d.weight" in key:
            each *= 4
        elif key.endswith(("dt_proj.bias", "dt_proj_bias", "A_log")):
            each.uniform_(-2, 0)
    return model


def in_parts(model, lengths=(7, 2, 1, 25, 5)):
    cache, logits = None, []
    for part in IDS.split(lengths, 1):
        output = model(part, use_cache=True, **{CACHE: cache})
        cache = output[CACHE]
        logits.append(output.logits)
    return torch.cat(logits, 1).float()


@pytest.mark.parametrize("name", FORGETFUL)
def test_parts_give_the_logits_of_the_whole(tmp_path, name):
    theirs = remembering(tmp_path, name)
    OwnRecurrence(choose_isa()).install(ours := copy.deepcopy(theirs))
    expected = theirs(IDS).logits
    assert continues_states(ours)
    assert relative_error(in_parts(theirs), expected) > 1e-2
    assert relative_error(in_parts(ours), expected) < 1e-4
    rounding = relative_error(theirs.bfloat16()(IDS).logits.float(), expected)
    assert relative_error(in_parts(ours.bfloat16()), expected) < 2 * rounding


def test_a_mixer_whose_forward_someone_has_replaced_is_not_counted_on(tmp_path):
    model = remembering(tmp_path, "mamba")
    assert continues_states(model)
    mixer = model.backbone.layers[1].mixer
    mixer.forward = mixer.forward
    assert not continues_states(model)


def test_a_scan_that_is_not_linear_in_its_state_is_left_alone():
    skip_unless_recent("its scans are written otherwise")
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan

    def squashed(hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state):
        options = {"D": D, "z": z, "delta_bias": delta_bias, "delta_softplus": delta_softplus}
        output, state = mamba_selective_scan(
            hidden_states, dt, A, B, C, **options, return_last_state=return_last_state
        )
        return output.tanh(), state

    assert [*continuing_substitutes({"plain": mamba_selective_scan, "other": squashed})] == [
        "plain"
    ]
