"""A sample of what benchmarks/reliability/architectures.py does for every causal LM type."""

import pytest
from support.comparison import Outcome, compare


@pytest.mark.parametrize("model_type", ["bloom", "gemma3n_text"])
def test_it_matches_transformers(model_type, tmp_path):
    verdict = compare(tmp_path, model_type)
    assert verdict.outcome is Outcome.MATCH, verdict.detail
