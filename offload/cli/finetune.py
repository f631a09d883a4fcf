import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from offload.base.errors import UsageError
from offload.cli import flags
from offload.cli.chat_flags import ChatFlags
from offload.cli.groups import PlacementFlags, tracing_to, with_groups
from offload.cli.output import emit_json
from offload.cli.training_flags import (
    ControlFlags,
    RunFlags,
    StepFlags,
    read_method,
    read_optimizer,
)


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
    *,
    loading: PlacementFlags,
    chat: ChatFlags,
    raw: Annotated[
        bool, flags.templating("--raw", help="Join prompts and completions without it.")
    ] = False,
    columns: flags.Columns = None,
    encoding: flags.Encoding = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the first example and the counts, and stop.")
    ] = False,
    step: StepFlags,
    controls: ControlFlags,
    run: RunFlags,
    trace: flags.Trace = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Fine-tune a model. Ctrl-C saves a checkpoint and leaves.

    \b
    Examples:
      offload finetune HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl -o tuned
      offload finetune MODEL --data pairs.csv -o tuned --method lora --resume
      offload finetune MODEL --data preferences.jsonl -o tuned --method dpo-lora
      offload finetune MODEL --data chats.jsonl --dry-run
      torchrun --nproc-per-node 2 -m offload finetune MODEL --data FILE -o DIR
    """
    if output is None and not dry_run:
        raise UsageError("Name a folder for the result with --output.")
    if step.steps and run.epochs is not None:
        raise UsageError("Give either --steps or --epochs, not both.")
    if raw and (chat.chat_template or chat.chat_template_kwargs):
        raise UsageError("With --raw there is no chat template to choose or to set.")
    # torch reads this once, on import. With huge pages, activations cause far fewer page faults.
    if "torch" not in sys.modules:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from offload.cli.finetuning import run_finetuning
    from offload.cli.training_data import DataRequest, preview_data
    from offload.cli.training_request import Request
    from offload.training.data.columns import parse_columns
    from offload.training.ranks import Ranks

    method, choice = read_method(step, controls), read_optimizer(step, controls)
    loading = replace(loading, adapter=step.adapter)
    asked = DataRequest(
        data=data,
        eval_data=run.eval_data,
        chat=chat,
        is_raw=raw,
        has_preferences=method.is_dpo,
        columns=parse_columns(columns),
        encoding=encoding,
        seq_len=step.seq_len,
        seed=run.seed,
    )
    if dry_run or output is None:
        counts = preview_data(model, asked, loading)
        if as_json:
            emit_json(counts)
        return
    request = Request(model, asked, output.expanduser(), method, choice, step, controls, run)
    if trace and (rank := Ranks.of_launcher().rank):
        trace = trace.with_name(f"{trace.stem}-rank{rank}{trace.suffix}")
    with tracing_to(trace):
        summary = run_finetuning(request, loading)
    if as_json and summary:
        emit_json(summary)
