from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from offload.base.errors import UsageError
from offload.base.sizes import parse_size
from offload.cli import common

if TYPE_CHECKING:
    from offload.hybrid.machine import Machine


def plan(
    model: common.Model,
    ram: common.Ram = None,
    gpu: common.Gpu = None,
    cxl: common.Cxl = None,
    cxl_nodes: common.CxlNodes = None,
    mirror: common.Mirror = None,
    device: common.Device = "auto",
    machine: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Plan for another machine: from `probe --save`, or laptop-8gb, rtx3060, "
            "rtx4090, cxl-server.",
        ),
    ] = None,
    drive: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="With --machine: what its drive reads in a second, such as 12GB."
        ),
    ] = None,
    train: Annotated[
        bool, Option("--train", help="Plan `finetune`, with the next nine flags.")
    ] = False,
    method: common.Method = "full",
    optimizer: common.Optimizer = "adamw",
    optimizer_rank: common.OptimizerRank = 32,
    batch_size: common.BatchSize = 4,
    accumulate: common.Accumulate = 1,
    seq_len: common.SeqLen = 512,
    lora_rank: common.LoraRank = 16,
    steps: common.Steps = None,
    scratch: common.Scratch = None,
    dtype: common.Dtype = "auto",
    ctx_size: common.CtxSize = None,
    threads: common.Threads = None,
    expert_profile: common.ExpertProfile = None,
    quantize: common.Quantize = None,
    fuse: common.Fuse = True,
    draft: common.Draft = None,
    profile: common.Profile = None,
    sparsity: common.Sparsity = None,
    config: common.Config = None,
    revision: common.Revision = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Say what would live where, and how fast it would run. Reads only the headers.

    Example: offload plan HuggingFaceTB/SmolLM2-1.7B-Instruct --ram 2GB
    """
    keywords: dict[str, Any] = dict(
        ram=ram,
        gpu=gpu,
        **common.cxl_options(cxl, cxl_nodes),
        mirror=mirror,
        scratch=scratch,
        device=device,
        machine=_described(machine, drive),
        dtype=dtype,
        ctx_size=ctx_size,
        threads=threads,
        expert_profile=expert_profile,
        quantize=quantize,
        fuse=fuse,
        draft=draft,
        profile=profile,
        sparsity=sparsity,
        config=config,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if train:
        from offload.cli.finetuning import open_for_training
        from offload.training.methods import Method
        from offload.training.optimizers.choice import Choice
        from offload.training.plan import plan_training

        chosen, choice = Method(method, lora_rank), Choice(optimizer, optimizer_rank)
        opening = open_for_training(model, chosen, choice, **keywords)
        planned = plan_training(opening, chosen, batch_size, seq_len, accumulate, choice=choice)
        result: Any = replace(planned, steps=steps)
        figures = {"step_seconds": result.step_seconds, "bottleneck": result.bottleneck}
    else:
        result, figures = common.open_model(model, **keywords).plan(), {}
    if as_json:
        common.emit_json(asdict(result) | figures)
    else:
        common.emit(result)


def _described(name: str | None, drive: str | None) -> "Machine | None":
    rate = None if drive is None else parse_size(drive.removesuffix("/s"), "--drive")
    if rate is not None and not (name and rate):
        raise UsageError("--drive takes a rate above zero, and changes the machine of --machine.")
    if name is None:
        return None
    from offload.hybrid.machine import read_machine

    machine = read_machine(name)
    return replace(machine, rates=replace(machine.rates, drive=rate)) if rate else machine
