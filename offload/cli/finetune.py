import math
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from offload.base.errors import UsageError
from offload.cli import common


def finetune(
    model: common.Model,
    data: Annotated[
        str, Option(metavar="FILE", help="JSONL, JSON, CSV, Parquet, text, or a Hub id.")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="For the result and the checkpoints.")],
    method: common.Method = "full",
    optimizer: common.Optimizer = "adamw",
    ram: common.Ram = None,
    gpu: common.Gpu = None,
    cxl: common.Cxl = None,
    cxl_nodes: common.CxlNodes = None,
    mirror: common.Mirror = None,
    device: common.Device = "auto",
    scratch: common.Scratch = None,
    steps: common.Steps = None,
    epochs: Annotated[float | None, Option(help="Instead of --steps. By default, 1.")] = None,
    batch_size: common.BatchSize = 4,
    accumulate: common.Accumulate = 1,
    seq_len: common.SeqLen = 512,
    lr: Annotated[
        float | None, Option(help="The highest rate. By default 2e-5, or 2e-4 for adapters.")
    ] = None,
    weight_decay: Annotated[float, Option(min=0, help="Of matrices.")] = 0.0,
    lora_rank: common.LoraRank = 16,
    optimizer_rank: common.OptimizerRank = 32,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="For the order and dropout.")] = 0,
    eval_data: Annotated[
        str | None, Option(metavar="FILE", help="By default, 5% of --data is held out.")
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 100,
    keep_checkpoints: Annotated[int, Option(min=1, help="The latest this many stay.")] = 2,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the latest checkpoint, if there is one.")
    ] = False,
    rank_timeout: Annotated[
        int,
        Option(
            min=1,
            max=10**6,
            metavar="SECONDS",
            help="Under torchrun: how long a rank waits for another.",
        ),
    ] = 900,
    dtype: common.Dtype = "auto",
    threads: common.Threads = None,
    config: common.Config = None,
    revision: common.Revision = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Fine-tune a model. Ctrl-C saves a checkpoint and leaves.

    Example: offload finetune HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --output tuned

    On several GPUs or machines: torchrun --nproc-per-node 2 -m offload finetune ...
    """
    common.check_size(ram)
    common.check_size(gpu, "--gpu")
    tiers = common.cxl_options(cxl, cxl_nodes)
    if steps and epochs is not None:
        raise UsageError("Give either --steps or --epochs, not both.")
    for flag, value in (("--epochs", epochs), ("--lr", lr)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{flag} must be a number above zero, not {value}.")
    if "torch" not in sys.modules:  # it reads this once. Activations then fault far fewer pages in
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from offload.cli.finetuning import Request, run_finetuning
    from offload.training.methods import Method
    from offload.training.optimizers.choice import Choice

    chosen, choice = Method(method, lora_rank), Choice(optimizer, optimizer_rank)
    request = Request(
        model=model,
        data=data,
        eval_data=eval_data,
        output=output.expanduser(),
        method=chosen,
        optimizer=choice,
        rank_timeout=rank_timeout,
        scratch=scratch,
        steps=steps,
        epochs=epochs or 1,
        batch_size=batch_size,
        accumulate=accumulate,
        seq_len=seq_len,
        lr=lr or chosen.learning_rate,
        weight_decay=weight_decay,
        seed=seed,
        save_every=save_every,
        keep_checkpoints=keep_checkpoints,
        resumes=resume,
    )
    loading: dict[str, Any] = {
        "ram": ram,
        "gpu": gpu,
        "device": device,
        "dtype": dtype,
        "threads": threads,
    }
    loading |= tiers | {"mirror": mirror}
    source = {"config": config, "revision": revision, "trust_remote_code": trust_remote_code}
    summary = run_finetuning(request, loading | source)
    if as_json and summary:
        common.emit_json(summary)
