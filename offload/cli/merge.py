import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from offload.base.errors import UsageError
from offload.base.folders import require_spaces
from offload.base.staging import contents_of, lock_folder, undo_killed_save
from offload.cli import flags
from offload.cli.chat_flags import ChatFlags, TemplateChoice
from offload.cli.export import Like, TensorType, is_gguf, require_memory, require_new, write_model
from offload.cli.groups import SourceFlags, open_model, with_groups
from offload.cli.output import emit_json, note
from offload.config import Options

if TYPE_CHECKING:
    from offload.loading.inspection import Inspection


@with_groups
def merge(
    model: flags.Model,
    adapter: Annotated[
        str, Option(metavar="PATH", help="A PEFT adapter's folder or Hub id, or a GGUF.")
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="PATH", help="An empty folder, or a new .gguf file."),
    ],
    dtype: Annotated[
        str,
        Option(
            metavar="NAME",
            help="Round a folder's weights to bfloat16 or float16, which can undo much of the "
            "training. By default, the weights that change are float32.",
        ),
    ] = "auto",
    tensor_type: TensorType = "auto",
    like: Like = None,
    chat_template: TemplateChoice = None,
    ram: flags.Ram = None,
    scratch: flags.Scratch = None,
    *,
    source: SourceFlags,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Add an adapter to its model, and save a plain checkpoint or a GGUF.

    \b
    Examples:
      offload merge HuggingFaceTB/SmolLM2-135M-Instruct --adapter tuned --output merged
      offload merge model.gguf --adapter tuned --output merged.gguf
    """
    flags.check_size(ram, "--ram")
    if not adapter:
        raise UsageError("--adapter takes a PEFT adapter's folder or Hub id.")
    output = output.expanduser()
    options = replace(source, ram=ram, gpu=0, scratch=scratch, train=True, adapter=adapter)
    if is_gguf(output):
        if dtype != "auto":
            raise UsageError("--dtype is for a folder. A GGUF takes --type.")
        _merge_to_gguf(model, options, output, tensor_type, like, chat_template, as_json)
        return
    if like or tensor_type != "auto":
        raise UsageError("--type and --like are for an --output that ends in .gguf.")
    _merge_to_folder(model, options, output, dtype, chat_template)
    note(f"Saved in {output}.")
    if as_json:
        emit_json({"output": str(output)})


def _merge_to_folder(
    model: str, options: Options, output: Path, dtype: str, chat_template: str | None
) -> None:
    if output.exists():
        os.close(_take(output))
    from offload.loading.architecture import parse_dtype
    from offload.training.adapters import load_adapter
    from offload.training.merging import merged_bytes
    from offload.training.result import Result

    rounded_to = parse_dtype(dtype)
    inspection = _open(model, options)
    assert inspection.adapter
    inspection.adapter.download()
    template = ChatFlags(chat_template).template(inspection)
    with _loaded(inspection) as loaded, ExitStack() as stack:
        stack.callback(os.close, _take(output))
        end_tokens = template.usual_end_tokens if chat_template else ()
        result = Result(loaded, inspection, inspection.tokenizer, end_tokens, rounded_to)
        result.run_dry(output)
        adapted = load_adapter(loaded, inspection.adapter)
        _merge(adapted, inspection, (output, merged_bytes(adapted, rounded_to), "the result"))
        result.save(output)


def _merge_to_gguf(
    model: str,
    options: Options,
    output: Path,
    tensor_type: str,
    like: str | None,
    chat_template: str | None,
    as_json: bool,
) -> None:
    """Plain LoRA is added as the file is written. Anything else is first merged in the model."""
    require_new(output)
    from offload.engine.runtime import runtime_of
    from offload.training.adapters import load_adapter
    from offload.training.export.opening import open_file, open_model_export, with_weights
    from offload.training.export.types import parse_type

    encoding, inspection = parse_type(tensor_type), _open(model, options)
    assert inspection.adapter
    file, template = open_file(inspection, like), ChatFlags(chat_template).template(inspection)
    found, is_whole = open_model_export(inspection, file, template)
    if is_whole:
        require_memory(inspection, found.needed_bytes)
        write_model(found, inspection, output, encoding, as_json)
        return
    with _loaded(inspection) as loaded:
        found = with_weights(found, _merge(load_adapter(loaded, inspection.adapter), inspection))
        ledger = runtime_of(loaded).parts.activation_budget.ledger
        ledger.claim(loaded, found.needed_bytes, "Exporting")
        write_model(found, inspection, output, encoding, as_json)


def _open(model: str, options: Options) -> "Inspection":
    from offload.training.adapters import read_adapter_config

    inspection = open_model(model, options)
    assert inspection.adapter
    read_adapter_config(inspection.adapter)
    return inspection


@contextmanager
def _loaded(inspection: "Inspection") -> Iterator[Any]:
    import torch

    from offload import api
    from offload.loading.loader import load_model
    from offload.loading.planning import Purpose, Workload, plan_load

    workload = Workload(dtype=torch.float32, decodes=False)
    loaded = load_model(plan_load(inspection, Purpose.LOAD_AT_ONCE, workload))
    try:
        yield loaded
    finally:
        api.close(loaded)


def _merge(adapted: Any, inspection: "Inspection", *uses: tuple[Path, int, str]) -> Any:
    """First checks that the drives have room for the changed weights, and for these other uses."""
    from offload.training.merging import merge_adapter, spilled_by_merging

    spilled = inspection.parsed.scratch.uses(spilled_by_merging(adapted))
    require_spaces([*uses, *spilled], "Merging", "choose another --output or --scratch")
    return merge_adapter(adapted)


def _take(output: Path) -> int:
    """Locks the output until the returned descriptor is closed. It must be empty, but for what a
    killed merge left, which is removed."""
    refusal = UsageError(f"{output} is not empty. Choose another --output.")
    if output.exists() and not output.is_dir():
        raise refusal
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = lock_folder(output)
    except OSError as error:
        raise UsageError(f"Cannot save the result in {output}: {error.strerror}.") from None
    undo_killed_save(output)
    if contents_of(output):
        os.close(lock)
        raise refusal
    return lock
