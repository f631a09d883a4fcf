"""Models whose steps only `generate` can make are refused before a batch starts."""

import pytest
from support.causal_lms import write_causal_lm

from offload.base.errors import UsageError
from offload.cli.answering import AnswerFlags, start_batch
from offload.config import Options
from offload.loading.inspection import inspect_model


@pytest.mark.parametrize("model_type", ["xlm", "xlnet", "cpmant"])
def test_they_are_refused_by_name(tmp_path, model_type):
    write_causal_lm(tmp_path, model_type)
    inspection = inspect_model(tmp_path, Options.from_keywords({}))
    with pytest.raises(UsageError, match=f"type {model_type}, .* one prompt at a time"):
        start_batch(inspection, AnswerFlags(), None)
