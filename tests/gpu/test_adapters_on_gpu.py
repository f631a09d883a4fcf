"""Adapters with a GPU. PEFT on the CPU is the reference."""

import torch
from support.batches import finish, request, tokens
from support.decoding import decode, is_one_program, write_decoder
from support.loras import mixed_requests, open_mixed, require_pefts_logits, using, write_lora
from support.tiny import relative_error

import offload


def test_adapters_share_passes_and_only_the_base_is_fused(gpu, tmp_path):
    references, model, batcher = open_mixed(tmp_path, "qwen3_moe")
    assert model.device == gpu.device
    require_pefts_logits(finish(batcher, *mixed_requests()), references)
    for adapter in (None, "all", None):
        require_pefts_logits(finish(batcher, using(adapter, request(tokens(9, 5)))), references)
        assert is_one_program(model) == (adapter is None), offload.stats(model).fusion


def test_decoding_is_fused_under_pefts_modules(gpu, tmp_path):
    write_decoder(base := tmp_path / "base", "qwen3_moe")
    reference = write_lora(base, tmp_path / "lora", 1, lambda path: path != "lm_head")
    model = offload.load(base, adapter=tmp_path / "lora", dtype=torch.float32)
    assert model.device == gpu.device
    assert relative_error(*(decode(each, 1, steps=3) for each in (model, reference))) < 1e-4
    assert is_one_program(model), offload.stats(model).fusion
