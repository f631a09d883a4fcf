"""The guest's kernel and initramfs, made from a Debian kernel package and a static busybox."""

import lzma
import re
import shlex
import shutil
import subprocess

MODULES = """
    virtio_pci 9pnet_virtio 9p nvme crc32c_generic ext4
    nfit nd_pmem dax_pmem device_dax kmem cxl_acpi cxl_pci cxl_mem dax_cxl
""".split()  # noqa: SIM905

# What the guest writes goes under /run, since the checkout or Python may be anywhere else.
EXCHANGE, DRIVE = "/run/exchange", "/run/drive"

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
set -e
trap 'poweroff -f' EXIT
mkdir -p /host /dev
mount -t devtmpfs dev /dev
for module in {modules}; do insmod /$module.ko; done
mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
ln -s /proc/self/fd /host/dev/fd
mount -t tmpfs run /host/run
mkdir -p /host{exchange} /host{drive} /host/dev/shm
mount -t 9p -o trans=virtio,msize=512000 exchange /host{exchange}
while [ ! -e /dev/nvme0n1 ]; do sleep 0.1; done
mount -t ext4 /dev/nvme0n1 /host{drive}
chroot /host {command}
"""


def make_boot_files(package, command, folder):
    """Gives the kernel, and an initramfs that runs `command` in the host's root and powers off."""
    unpacked, tree = folder / "package", folder / "initramfs"
    subprocess.run(["dpkg-deb", "-x", package, unpacked], check=True)
    kernels = list(unpacked.glob("boot/vmlinuz-*"))
    if not kernels:
        raise SystemExit(
            f"{package} has no kernel. If it is a metapackage, get what it depends on."
        )
    kernel = shutil.copy(kernels[0], folder)
    (tree / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), tree / "bin")
    modules = " ".join(_copy_modules(unpacked, tree))
    script = INIT.format(
        modules=modules, exchange=EXCHANGE, drive=DRIVE, command=shlex.join(command)
    )
    (tree / "init").write_text(script)
    (tree / "init").chmod(0o755)
    shutil.rmtree(unpacked)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    initramfs = folder / "initramfs.cpio"
    with initramfs.open("wb") as output:
        archive = ["cpio", "--quiet", "-o", "-H", "newc"]
        subprocess.run(archive, input=names.encode(), cwd=tree, stdout=output, check=True)
    return kernel, initramfs


def _copy_modules(unpacked, tree):
    """Gives their names, each after those it needs. A module that is not there is built in."""
    files = {path.name.split(".")[0].replace("-", "_"): path for path in unpacked.rglob("*.ko*")}
    ordered = []

    def add(name):
        if name in ordered or name not in files:
            return
        code = files[name].read_bytes()
        code = lzma.decompress(code) if files[name].suffix == ".xz" else code
        for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
            add(needed.replace("-", "_"))
        (tree / f"{name}.ko").write_bytes(code)
        ordered.append(name)

    for name in MODULES:
        add(name)
    return ordered
