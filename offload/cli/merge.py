from pathlib import Path
from typing import Annotated

from typer import Option

from offload.base.errors import UsageError
from offload.base.folders import require_spaces
from offload.cli import flags
from offload.cli.groups import SourceFlags, open_model, with_groups
from offload.cli.output import emit_json, note


@with_groups
def merge(
    model: flags.Model,
    adapter: Annotated[str, Option(metavar="DIR", help="A PEFT adapter's folder or Hub id.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="An empty folder for the result.")
    ],
    ram: flags.Ram = None,
    scratch: flags.Scratch = None,
    *,
    source: SourceFlags,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Add an adapter to its model, and save a plain checkpoint.

    \b
    Example:
      offload merge HuggingFaceTB/SmolLM2-135M-Instruct --adapter tuned --output merged
    """
    flags.check_size(ram, "--ram")
    output = output.expanduser()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UsageError(f"{output} is not empty. Choose another --output.")
    import torch

    from offload import api
    from offload.training.adapters import (
        check_adapter,
        load_adapter,
        merge_adapter,
        spilled_by_merging,
    )

    check_adapter(adapter)
    opening = open_model(model, ram, gpu="0", scratch=scratch, train=True, **source.keywords())
    opening.prefer_dtype(torch.float32)
    tokenizer, loaded, dtype = opening.tokenizer, api.start(opening), opening.saved_dtype
    size = sum(each.numel() for each in loaded.parameters()) * dtype.itemsize
    adapted = load_adapter(loaded, adapter)
    uses = [
        (output, size, "the result"),
        *opening.scratch.uses(spilled_by_merging(adapted)),
    ]
    require_spaces(uses, "Merging", "choose another --output or --scratch")
    merge_adapter(adapted).save_pretrained(output, dtype=dtype, max_shard_size="5GB")
    tokenizer.save_pretrained(output)
    api.close(loaded)
    note(f"Saved in {output}.")
    if as_json:
        emit_json({"output": str(output)})
