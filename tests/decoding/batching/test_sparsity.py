"""With a sparsity, a prompt uses every neuron, however it is cut and whatever of it is kept."""

import pytest
from support.batches import error_of, finish, request, start, tokens


@pytest.mark.parametrize("length", [33, 40])
def test_the_last_token_of_a_prompt_uses_every_neuron(llama, reference, profile, length):
    _, batcher = start(llama, chunk=16, profile=profile, sparsity=0.5)
    first, again = (finish(batcher, request(tokens(length, 1), 1))[0] for _ in range(2))
    assert max(error_of(each, reference) for each in (first, again)) < 1e-4
    assert length < 40 or again.cached_tokens > 30
