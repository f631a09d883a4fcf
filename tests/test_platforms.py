"""Windows and macOS, as far as Linux can imitate them."""

import json
import sys
from pathlib import Path

import pytest
from support.commands import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux does the imitating")

TESTS = Path(__file__).parent

# The standard library and typer have their own ways on Windows, so they are imported first.
ON_WINDOWS = """
import sys, sysconfig, typer.rich_utils, typer.testing, tempfile
sysconfig.get_config_vars()
from support.platforms import pretend_windows
pretend_windows()
"""
COMMAND = ON_WINDOWS + "from offload.cli.main import main; main()"

ON_MACOS = """
import json, sys, psutil, torch, torch._dynamo, transformers, peft, datasets
from support.platforms import pretend_macos
uncached = pretend_macos()
import pytest
status = pytest.main(sys.argv[1:])
print(json.dumps({"status": status, "uncached": len(uncached)}))
"""
MACOS_TESTS = [
    "cli/test_commands.py",
    "memory/test_cyclic.py",
    "memory/test_pages.py",
    "storage/test_reader.py",
    "kv_cache/test_blocks.py",
    "experts/test_caching.py",
    "training/test_finetune.py",
]
USE_LINUX_THEMSELVES = "unaligned_extents or full_disk"


def run(code, *arguments):
    return python("-c", f"import sys; sys.path.append({str(TESTS)!r})\n{code}", *arguments)


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]], ids=" ".join)
def test_help_works_on_windows(arguments):
    outcome = run(COMMAND, *arguments)
    assert outcome.status == 0, outcome.err
    assert "Usage" in outcome.out


@pytest.mark.parametrize("arguments", [["run", "a/model"], ["probe"], ["cache"]], ids=" ".join)
def test_a_command_on_windows_names_wsl2(arguments):
    status, out, err = run(COMMAND, *arguments)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert "WSL2" in err


def test_loading_on_windows_names_wsl2():
    last = run(ON_WINDOWS + "import offload; offload.load('a/model')").err.splitlines()[-1]
    assert "OffloadError" in last
    assert "WSL2" in last


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_running_and_training_need_nothing_that_macos_lacks():
    outcome = run(
        ON_MACOS,
        "-q",
        "-k",
        f"not ({USE_LINUX_THEMSELVES})",
        *(TESTS / each for each in MACOS_TESTS),
    )
    found = json.loads(outcome.out.splitlines()[-1])
    assert found["status"] == 0, outcome.out
    assert found["uncached"]
