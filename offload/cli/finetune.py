import math
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from offload.base.errors import UsageError
from offload.cli import flags
from offload.cli.chat_flags import ChatFlags
from offload.cli.groups import PlacementFlags, tracing_to, with_groups
from offload.cli.output import emit_json


@with_groups
def finetune(
    model: flags.Model,
    data: Annotated[
        str, Option(metavar="FILE", help="JSONL, JSON, CSV, Parquet, text, or a Hub id.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="For the result and the checkpoints."),
    ] = None,
    method: flags.Method = "full",
    optimizer: flags.Optimizer = "adamw",
    *,
    loading: PlacementFlags,
    chat: ChatFlags,
    columns: flags.Columns = None,
    encoding: flags.Encoding = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the first example and the counts, and stop.")
    ] = False,
    steps: flags.Steps = None,
    epochs: Annotated[
        float | None, flags.training(help="Instead of --steps. By default, 1.")
    ] = None,
    batch_size: flags.BatchSize = 4,
    accumulate: flags.Accumulate = 1,
    seq_len: flags.SeqLen = 512,
    lr: Annotated[
        float | None,
        flags.training(help="The highest rate. By default 2e-5, or 2e-4 for adapters."),
    ] = None,
    weight_decay: Annotated[float, flags.training(min=0, help="Of matrices.")] = 0.0,
    lora_rank: flags.LoraRank = 16,
    optimizer_rank: flags.OptimizerRank = 32,
    seed: Annotated[
        int, flags.training(min=0, max=2**31 - 1, help="For the order and dropout.")
    ] = 0,
    eval_data: Annotated[
        str | None, flags.training(metavar="FILE", help="By default, 5% of --data is held out.")
    ] = None,
    save_every: Annotated[int, flags.training(min=1, help="Steps between checkpoints.")] = 100,
    keep_checkpoints: Annotated[int, flags.training(min=1, help="The latest this many stay.")] = 2,
    resume: Annotated[
        bool, flags.training("--resume", help="Go on from the latest checkpoint, if there is one.")
    ] = False,
    rank_timeout: Annotated[
        int,
        flags.training(
            min=1,
            max=10**6,
            metavar="SECONDS",
            help="Under torchrun: how long a rank waits for another.",
        ),
    ] = 900,
    trace: flags.Trace = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Fine-tune a model. Ctrl-C saves a checkpoint and leaves.

    \b
    Examples:
      offload finetune HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl -o tuned
      offload finetune MODEL --data pairs.csv -o tuned --method lora --resume
      offload finetune MODEL --data chats.jsonl --dry-run
      torchrun --nproc-per-node 2 -m offload finetune MODEL --data FILE -o DIR
    """
    if output is None and not dry_run:
        raise UsageError("Name a folder for the result with --output.")
    if steps and epochs is not None:
        raise UsageError("Give either --steps or --epochs, not both.")
    for flag, value in (("--epochs", epochs), ("--lr", lr)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{flag} must be a number above zero, not {value}.")
    # torch reads this once, on import. With huge pages, activations cause far fewer page faults.
    if "torch" not in sys.modules:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from offload.cli.finetuning import Request, run_finetuning
    from offload.cli.training_data import DataRequest, preview_data
    from offload.training.data.columns import parse_columns
    from offload.training.methods import Method
    from offload.training.optimizers.choice import Choice

    chosen, choice = Method(method, lora_rank), Choice(optimizer, optimizer_rank)
    asked = DataRequest(data, eval_data, chat, parse_columns(columns), encoding, seq_len, seed)
    if dry_run or output is None:
        counts = preview_data(model, asked, loading)
        if as_json:
            emit_json(counts)
        return
    request = Request(
        model=model,
        data=asked,
        output=output.expanduser(),
        method=chosen,
        optimizer=choice,
        rank_timeout=rank_timeout,
        steps=steps,
        epochs=epochs or 1,
        batch_size=batch_size,
        accumulate=accumulate,
        lr=lr or chosen.learning_rate,
        weight_decay=weight_decay,
        save_every=save_every,
        keep_checkpoints=keep_checkpoints,
        resumes=resume,
    )
    with tracing_to(_for_this_rank(trace) if trace else None):
        summary = run_finetuning(request, loading)
    if as_json and summary:
        emit_json(summary)


def _for_this_rank(path: Path) -> Path:
    from offload.training.ranks import Ranks

    rank = Ranks.of_launcher().rank
    return path.with_name(f"{path.stem}-rank{rank}{path.suffix}") if rank else path
