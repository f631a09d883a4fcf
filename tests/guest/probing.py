"""`offload probe` on four nodes. Its rates are the emulator's, and say nothing about real cards."""

import json

from guest.discovery import KINDS
from guest.hardware import CXL_NODE, DRAM_NODE
from guest.report import megabytes
from typer.testing import CliRunner

from offload.cli.main import app
from offload.machine.topology import Kind


def check_probe(report, folder):
    with report.section("offload probe"):
        result = CliRunner().invoke(app, ["probe", str(folder), "--json"], catch_exceptions=False)
        found = json.loads(result.stdout)
        kinds = {node["number"]: node["kind"] for node in found["nodes"]}
        holds = kinds == KINDS | {CXL_NODE: Kind.CXL} and found["cxl"]["nodes"] == [CXL_NODE]
        report.check(holds, "it names each node, and the tier", kinds)
        # Each access to the card leaves the emulator's fast path, so only a sample that lies there
        # can be this much slower.
        rates = {node["number"]: node["bytes_per_second"] for node in found["nodes"]}
        measured = ", ".join(f"node {n} reads {megabytes(rate)}/s" for n, rate in rates.items())
        report.check(2 * rates[CXL_NODE] < rates[DRAM_NODE], "it measures the card", measured)
