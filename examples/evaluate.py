"""Scores an offloaded model with lm-evaluation-harness: pip install lm-eval.

python examples/evaluate.py [TASK ...]    # such as arc_easy; by default, a few questions of its own
"""

import sys
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM

import offload

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
ROWS = [{"country": country, "answer": index} for index, country in enumerate(CAPITALS)]
OWN_TASK = {  # it needs no download
    "task": "capitals",
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(ROWS)},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_choice": list(CAPITALS.values()),
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def evaluate(tasks: list[str]) -> dict[str, Any]:
    model = offload.load(NAME, ram="250MB")
    # One read of the weights serves a whole batch.
    scorer = HFLM(model, tokenizer=offload.load_tokenizer(NAME), batch_size=16)
    return lm_eval.simple_evaluate(scorer, tasks=tasks or [OWN_TASK])


if __name__ == "__main__":
    print(lm_eval.utils.make_table(evaluate(sys.argv[1:])))
