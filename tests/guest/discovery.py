"""Takes the CXL card through its states, leaving each by the very command that offload suggests."""

import json
import subprocess
import tempfile
from pathlib import Path

from guest import hardware
from guest.recorder import record, unprivileged
from guest.report import megabytes
from support.sysfs import write_tree

import offload
from offload.machine.topology import Kind, read_topology

AUTO_ONLINE = Path("/sys/devices/system/memory/auto_online_blocks")
KINDS = {
    hardware.DRAM_NODE: Kind.DRAM,
    hardware.PLAIN_NODE: Kind.OTHER,
    hardware.NVDIMM_NODE: Kind.PMEM,
}


class Discovery:
    def __init__(self, report, recordings, model):
        """Without a `model`, the errors of `offload.load` go unchecked."""
        self._report, self._recordings, self._model = report, recordings, model

    def check_all(self):
        """Leaves the card online."""
        _run("ndctl create-namespace --force --reconfig=namespace0.0 --mode=devdax --map=mem")
        _run("daxctl reconfigure-device --mode=system-ram dax0.0")
        self._hint("no_region", "cxl create-region")
        self._hint("blocks_offline", "daxctl online-memory")
        region, dax = self._expect_online("online").devices
        with unprivileged():
            entries, topology = record(), read_topology()
        self._keep("online_unprivileged", entries, topology)
        same = topology == read_topology()
        self._report.check(same, "a user other than root finds the same", _describe(topology))
        _run(f"daxctl reconfigure-device --mode=devdax --force {dax}")
        _run(f"cxl disable-region {region}")
        self._hint("region_disabled", "cxl enable-region")
        _run(f"daxctl reconfigure-device --mode=devdax {dax}")
        self._hint("devdax", "daxctl reconfigure-device")
        self._expect_online()
        # Debian's kernel does this by default, and daxctl then wants to be forced.
        _run(f"daxctl reconfigure-device --mode=devdax --force {dax}")
        AUTO_ONLINE.write_text("online_movable")
        self._hint(None, "daxctl reconfigure-device --mode=system-ram --force")
        self._expect_online()

    def _hint(self, state, expected):
        topology = self._look(state)
        [offline] = topology.offline
        holds = offline.hint.startswith(expected) and offline.size_bytes == hardware.CXL_BYTES
        self._report.check(
            holds and {node.number: node.kind for node in topology.nodes} == KINDS,
            f"{state or 'devdax, with automatic onlining'}",
            f"{offline.name}, {megabytes(offline.size_bytes)}, mend `{offline.hint}`",
        )
        if self._model:
            message = refusal(self._model, cxl="64MB")
            self._report.check(offline.hint in message, "cxl= is refused with the mend", message)
        _run(offline.hint)

    def _expect_online(self, state=None):
        topology = self._look(state)
        kinds = {node.number: node.kind for node in topology.nodes}
        holds = kinds == KINDS | {hardware.CXL_NODE: Kind.CXL} and not topology.offline
        self._report.check(holds, "online after the mend", _describe(topology))
        return topology.nodes[-1]

    def _look(self, state):
        topology = read_topology()
        if state:
            self._keep(state, record(), topology)
        return topology

    def _keep(self, state, entries, topology):
        with tempfile.TemporaryDirectory() as folder:
            if (replayed := read_topology(write_tree(entries, folder))) != topology:
                self._report.check(False, f"the recording {state} is complete", replayed)
        (self._recordings / f"{state}.json").write_text(json.dumps(entries, indent=0) + "\n")


def refusal(model, **options):
    try:
        offload.close(offload.load(model, **options))
    except offload.OffloadError as error:
        return str(error)
    return "it was loaded"


def _describe(topology):
    return ", ".join(f"{n.number} {n.kind} {megabytes(n.total_bytes)}" for n in topology.nodes)


def _run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{command}` failed: {done.stderr}")
