"""The emulated machine: DRAM with the CPUs, and three nodes that look alike for having none."""

import itertools
import shutil
from pathlib import Path

DRAM_NODE, PLAIN_NODE, NVDIMM_NODE = 0, 1, 2
CXL_NODE = 3  # The kernel gives a CXL window the next free number.
DRAM_BYTES, PLAIN_BYTES, NVDIMM_BYTES, CXL_BYTES = 3 << 30, 512 << 20, 512 << 20, 512 << 20


def qemu_command(qemu, kernel, initramfs, drive, exchange):
    options = [
        ("-accel", "tcg"),
        ("-machine", "q35,cxl=on,nvdimm=on"),
        # Under a hypervisor the kernel cannot flush all caches, and so commits no CXL region.
        # With fast string instructions it would fill the emulated card a byte at a time.
        ("-cpu", "max,hypervisor=off,erms=off,fsrm=off,fsrs=off,fzrm=off,la57=off"),
        ("-smp", "2"),
        ("-nic", "none"),
        ("-display", "none"),
        ("-serial", "stdio"),
        ("-kernel", kernel),
        ("-initrd", initramfs),
        (
            "-append",
            "console=ttyS0 loglevel=3 panic=-1 mitigations=off memhp_default_state=offline",
        ),
        *_firmware(qemu),
        *_nodes(),
        *_cxl_card(),
        # Emulated CXL memory takes DMA only in small pieces, which NVMe can do and virtio cannot.
        ("-drive", f"id=drive,if=none,format=raw,cache=unsafe,file={drive}"),
        ("-device", "nvme,bus=pcie.0,drive=drive,serial=offload"),
        *_share("host", "/", "readonly=on,multidevs=remap"),
        *_share("exchange", exchange, "multidevs=remap"),
    ]
    return [qemu, "-nodefaults", "-no-reboot", *map(str, itertools.chain(*options))]


def _firmware(qemu):
    """An unpacked qemu would otherwise take the firmware of the one that is installed."""
    share = Path(shutil.which(qemu)).parents[1] / "share"
    return [("-L", share / name) for name in ("qemu", "seabios")]


def _nodes():
    return [
        ("-m", f"{(DRAM_BYTES + PLAIN_BYTES) >> 20}M,slots=2,maxmem=8G"),
        ("-object", f"memory-backend-ram,id=dram,size={DRAM_BYTES}"),
        ("-object", f"memory-backend-ram,id=plain,size={PLAIN_BYTES}"),
        ("-object", f"memory-backend-ram,id=nvdimm,size={NVDIMM_BYTES}"),
        ("-numa", f"node,nodeid={DRAM_NODE},cpus=0-1,memdev=dram"),
        ("-numa", f"node,nodeid={PLAIN_NODE},memdev=plain"),
        ("-numa", f"node,nodeid={NVDIMM_NODE}"),
        ("-numa", f"dist,src={DRAM_NODE},dst={PLAIN_NODE},val=24"),
        ("-numa", f"dist,src={DRAM_NODE},dst={NVDIMM_NODE},val=17"),
        ("-numa", f"dist,src={PLAIN_NODE},dst={NVDIMM_NODE},val=28"),
        ("-device", f"nvdimm,memdev=nvdimm,node={NVDIMM_NODE}"),
    ]


def _cxl_card():
    return [
        ("-object", f"memory-backend-ram,id=card,size={CXL_BYTES}"),
        ("-device", "pxb-cxl,id=bridge,bus=pcie.0,bus_nr=12"),
        ("-device", "cxl-rp,id=root_port,bus=bridge,port=0,chassis=0,slot=2"),
        ("-device", "cxl-type3,bus=root_port,volatile-memdev=card"),
        ("-machine", "cxl-fmw.0.targets.0=bridge,cxl-fmw.0.size=4G"),
    ]


def _share(tag, path, options):
    return [
        ("-fsdev", f"local,id={tag},path={path},security_model=none,{options}"),
        ("-device", f"virtio-9p-pci,bus=pcie.0,fsdev={tag},mount_tag={tag}"),
    ]
