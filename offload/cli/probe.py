from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from offload.base.errors import UsageError
from offload.base.sizes import format_size
from offload.cli import common


def probe(
    folder: Annotated[
        Path | None,
        Argument(
            exists=True, file_okay=False, help="On the drive to measure. By default, the Hub cache."
        ),
    ] = None,
    save: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Describe this machine, for `plan --machine`."),
    ] = None,
    device: common.Device = "auto",
    threads: common.Threads = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Measure this machine's memory, drive and GPU, and keep the result for later plans."""
    if save and not save.absolute().parent.is_dir():
        raise UsageError(f"--save {save}: there is no folder {save.parent}.")
    import torch
    from huggingface_hub.constants import HF_HUB_CACHE

    from offload.hybrid.machine import write_machine
    from offload.kernels.levels import available_levels
    from offload.models.hardware import Hardware, prepare_kernels
    from offload.models.options import gpu_request

    hardware = Hardware(level := prepare_kernels(threads), gpu_request(None, device))
    folder = folder or Path(HF_HUB_CACHE)
    machine = hardware.describe(save.stem if save else "this machine", folder)
    if save:
        write_machine(machine, save)
    rates, card = machine.rates, machine.card
    if as_json:
        common.emit_json(
            {
                "cpu": machine.cpu,
                "threads": torch.get_num_threads(),
                "kernels": level.name,
                "available_kernels": available_levels(),
                "ram_bytes": machine.ram_bytes,
                "free_ram_bytes": machine.free_ram_bytes,
                "ram_bytes_per_second": rates.ram,
                "kernel_bytes_per_second": rates.kernel,
                "folder": str(folder),
                "drive_bytes_per_second": rates.drive,
                "gpu": asdict(card) | {"rates": asdict(rates.gpu)} if card and rates.gpu else None,
                "no_gpu_reason": hardware.no_gpu_reason,
            }
        )
        return
    drive = (
        f"reads {format_size(rates.drive)}/s" if rates.drive else "not measured: cannot write there"
    )
    common.emit(
        f"CPU      {machine.cpu}, {torch.get_num_threads()} threads\n"
        f"Kernels  {level.name} (of {', '.join(available_levels())}), "
        f"multiply {format_size(rates.kernel)}/s\n"
        f"RAM      {format_size(machine.free_ram_bytes)} free of {format_size(machine.ram_bytes)}, "
        f"reads {format_size(rates.ram)}/s\n"
        f"Drive    {folder}, {drive}"
    )
    if not (card and rates.gpu):
        common.emit(f"GPU      none. {hardware.no_gpu_reason or ''}".strip())
        return
    common.emit(
        f"GPU      {card.name}, {format_size(card.free_bytes)} free of "
        f"{format_size(card.total_bytes)}, multiplies {format_size(rates.gpu.kernel)}/s, "
        f"{rates.gpu.flops / 1e12:.3g} TFLOP/s\n"
        f"Link     {card.link}, copies {format_size(rates.gpu.link)}/s; with the CPU's kernels, "
        f"{format_size(rates.gpu.shared)}/s in all"
    )
