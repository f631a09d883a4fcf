import os
from pathlib import Path

import pytest
from support.commands import python

pytest.importorskip("triton")

SCRIPT = Path(__file__).with_name("triton_check.py")


def run(tmp_path, *arguments, **variables):
    variables |= {"PYTHONPATH": str(SCRIPT.parents[1]), "TRITON_CACHE_DIR": str(tmp_path)}
    outcome = python(SCRIPT, *arguments, env=os.environ | variables)
    assert outcome.status == 0, outcome.err


def test_every_format_in_the_interpreter(tmp_path):
    run(tmp_path, "interpret", TRITON_INTERPRET="1")


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    """Between them, these take most branches. Without names, the script compiles every format."""
    run(tmp_path, "80,90", "Q5_K", "MXFP4", "INT4/32")


@pytest.mark.slow
def test_the_kernels_compile_from_turing_to_blackwell(tmp_path):
    run(
        tmp_path,
        "75,86,89,100,120",
        "Q4_K",
        "INT4/32",
        "IQ2_XXS",
        "IQ1_S",
        "IQ1_M",
        "NVFP4",
        "INT4/bf16",
    )
