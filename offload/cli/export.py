from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from offload.base.errors import CheckpointError, UsageError
from offload.base.sizes import ProcessSize, format_size
from offload.cli import flags
from offload.cli.chat_flags import ChatFlags, TemplateChoice
from offload.cli.groups import SourceFlags, open_model, with_groups
from offload.cli.output import emit_json, note
from offload.config import Options

if TYPE_CHECKING:
    from offload.formats.encodings import Encoding
    from offload.loading.inspection import Inspection
    from offload.training.export.model import ModelExport
    from offload.training.export.writing import Entry

Like = Annotated[
    str | None,
    Option(metavar="GGUF", help="Where the base is safetensors: a GGUF of it, for its layout."),
]
TensorType = Annotated[
    str,
    Option(
        "--type",
        metavar="NAME",
        help="For a GGUF's changed tensors: F32, F16, BF16, Q8_0, Q5_K or Q4_K. By default one "
        "that is finer than the base's, since rounding can undo the training.",
    ),
]


@with_groups
def export(
    result: Annotated[
        str, Argument(metavar="RESULT", help="An adapter or a tuned model: a folder or a Hub id.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A new .gguf file.")],
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="What it was tuned from. An adapter usually remembers that."),
    ] = None,
    like: Like = None,
    tensor_type: TensorType = "auto",
    chat_template: TemplateChoice = None,
    ram: flags.Ram = None,
    *,
    source: SourceFlags,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Write an adapter or a tuned model as a GGUF, for llama.cpp.

    \b
    Examples:
      offload export adapter --output adapter.gguf
      offload export tuned --base model.gguf --output tuned.gguf
    """
    flags.check_size(ram, "--ram")
    output = output.expanduser()
    if not is_gguf(output):
        raise UsageError(f"--output takes a name that ends in .gguf, not {output}.")
    require_new(output)
    from offload.loading.options import hub_options
    from offload.storage.checkpoint import locate
    from offload.training.export.opening import open_file, open_model_export
    from offload.training.export.types import parse_type

    encoding, options = parse_type(tensor_type), replace(source, ram=ram, gpu=0, train=True)
    located = locate(result, hub_options(options, is_for_another=base is not None))
    if located.gguf or located.tag:
        raise UsageError(f"{result} is a GGUF already. `offload merge` adds an adapter to one.")
    if located.folder.fetch("adapter_config.json"):
        if chat_template:
            raise UsageError("llama.cpp takes no chat template from an adapter. Merge it instead.")
        inspection = _open_base(base, replace(options, adapter=result))
        _write_adapter(inspection, like, output, encoding, as_json)
        return
    inspection = open_model(result, options)
    template = ChatFlags(chat_template).template(inspection)
    found, _ = open_model_export(inspection, open_file(inspection, like or base), template)
    require_memory(inspection, found.needed_bytes)
    write_model(found, inspection, output, encoding, as_json)


def is_gguf(output: Path) -> bool:
    return output.suffix.lower() == ".gguf"


def require_new(output: Path) -> None:
    """So nothing is ever written over, least of all the base."""
    if output.exists() or output.is_symlink():
        raise UsageError(f"{output} exists. Remove it, or choose another --output.")


def require_memory(inspection: "Inspection", nbytes: int) -> None:
    from offload.machine.system import process_bytes, trim_heap
    from offload.memory.budget import make_budget

    trim_heap()
    ram = inspection.parsed.ram
    assert isinstance(ram, ProcessSize)
    budget = make_budget(replace(ram, outside=process_bytes()), nbytes)
    if nbytes > budget.usable:
        raise budget.refusal(nbytes, "Exporting")


def write_model(
    found: "ModelExport",
    inspection: "Inspection",
    output: Path,
    encoding: "Encoding | None",
    as_json: bool,
) -> None:
    is_private = _is_private(inspection) or found.checkpoint.is_private
    changed, rounding = found.write(output, encoding, is_private)
    note(f"Saved {_described(output, changed, 'changed tensors')}.")
    if changed:
        note(
            f"Rounding kept {rounding.kept:.0%} of the change from "
            f"{found.checkpoint.files[0].name}, and added noise of {rounding.noise:.2f} times its "
            "size."
        )
    if as_json:
        figures = {"changed_tensors": len(changed), "kept": rounding.kept, "noise": rounding.noise}
        emit_json({"output": str(output), **figures})


def _open_base(base: str | None, options: Options) -> "Inspection":
    from offload.loading.adapter_files import AdapterFiles

    if base:
        return open_model(base, options)
    files = AdapterFiles.named_in(options)
    assert files
    if not (named := files.base_name):
        raise UsageError(f"{files.name} does not say what it was trained on. Give --base.")
    try:
        revision = options.revision or (files.base.revision if files.base else None)
        return open_model(named, replace(options, revision=revision))
    except CheckpointError as error:
        raise CheckpointError(f"{error} If the adapter's base has moved, give --base.") from error


def _write_adapter(
    inspection: "Inspection",
    like: str | None,
    output: Path,
    encoding: "Encoding | None",
    as_json: bool,
) -> None:
    import torch

    from offload.training.export.opening import open_adapter_export, open_file

    if not isinstance(dtype := encoding or torch.float32, torch.dtype):
        raise UsageError(f"For an adapter, --type takes F32, F16 or BF16, not {dtype}.")
    found = open_adapter_export(inspection, open_file(inspection, like))
    require_memory(inspection, found.needed_bytes)
    entries = found.write(output, dtype, _is_private(inspection))
    note(f"Saved {_described(output, entries, 'factors')}. Give it to llama.cpp with --lora.")
    if as_json:
        emit_json({"output": str(output), "changed_tensors": len(entries) // 2})


def _is_private(inspection: "Inspection") -> bool:
    adapter = inspection.adapter
    return inspection.checkpoint.is_private or bool(adapter and adapter.is_private)


def _described(output: Path, entries: list["Entry"], things: str) -> str:
    from offload.training.export.types import name_of

    counts = Counter(name_of(each.encoding) for each in entries).most_common()
    listed = ", ".join(f"{count} in {name}" for name, count in counts) or "none"
    return f"{output} ({format_size(output.stat().st_size)}; {things}: {listed})"
