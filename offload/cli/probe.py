from pathlib import Path
from typing import Annotated

from typer import Argument

from offload.base.sizes import format_size
from offload.cli import common


def probe(
    folder: Annotated[
        Path | None,
        Argument(
            exists=True, file_okay=False, help="On the drive to measure. By default, the Hub cache."
        ),
    ] = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Measure this machine's memory and drive, and keep the result for later plans."""
    import torch
    from huggingface_hub.constants import HF_HUB_CACHE

    from offload.kernels.levels import available_levels
    from offload.memory import cpu, system
    from offload.memory.probe import probe as measure
    from offload.models.opening import prepare_kernels

    level, memory = prepare_kernels(threads), system.system_memory()
    folder = folder or Path(HF_HUB_CACHE)
    rates = measure(level, folder, [], memory.available, refresh=True)
    if as_json:
        common.emit_json(
            {
                "cpu": cpu.cpu_name(),
                "threads": torch.get_num_threads(),
                "kernels": level.name,
                "available_kernels": available_levels(),
                "ram_bytes": memory.total,
                "free_ram_bytes": memory.available,
                "ram_bytes_per_second": rates.ram,
                "kernel_bytes_per_second": rates.kernel,
                "folder": str(folder),
                "drive_bytes_per_second": rates.drive,
            }
        )
        return
    drive = (
        f"reads {format_size(rates.drive)}/s" if rates.drive else "not measured: cannot write there"
    )
    common.emit(
        f"CPU      {cpu.cpu_name()}, {torch.get_num_threads()} threads\n"
        f"Kernels  {level.name} (of {', '.join(available_levels())}), "
        f"multiply {format_size(rates.kernel)}/s\n"
        f"RAM      {format_size(memory.available)} free of {format_size(memory.total)}, "
        f"reads {format_size(rates.ram)}/s\n"
        f"Drive    {folder}, {drive}"
    )
