"""Named adapters with a GPU. PEFT on the CPU is the reference."""

from support.batches import finish, request, tokens
from support.decoding import is_one_program
from support.loras import mixed_requests, open_mixed, require_pefts_logits, using

import offload


def test_adapters_share_passes_and_only_the_base_is_fused(gpu, tmp_path):
    references, model, batcher = open_mixed(tmp_path, "qwen3_moe")
    assert model.device == gpu.device
    require_pefts_logits(finish(batcher, *mixed_requests()), references)
    for adapter in (None, "all", None):
        require_pefts_logits(finish(batcher, using(adapter, request(tokens(9, 5)))), references)
        assert is_one_program(model) == (adapter is None), offload.stats(model).fusion
