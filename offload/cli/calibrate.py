import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from offload.base.errors import UsageError
from offload.base.sizes import format_size
from offload.base.text import read_file
from offload.cli import flags
from offload.cli.groups import PlacementFlags, open_model, with_groups
from offload.cli.output import emit, emit_json, note


@with_groups
def calibrate(
    model: flags.Model,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text like that you will use. By default, offload's own."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="PATH", help="By default, MODEL.profile here."),
    ] = None,
    tokens: Annotated[
        int, Option(min=512, max=2**16, help="The most to use. A quarter is held out.")
    ] = 2048,
    encoding: flags.Encoding = None,
    *,
    loading: PlacementFlags,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Make a profile of a model's neurons, for --profile and --sparsity.

    \b
    Example:
      offload calibrate HuggingFaceTB/SmolLM2-1.7B-Instruct --output smol.profile
    """
    name = re.sub(r"[^\w.-]+", "-", os.path.basename(os.path.abspath(model)))
    path = (output or Path(f"{name}.profile")).expanduser()
    if encoding and not data:
        raise UsageError("--encoding goes with --data.")
    text = read_file(data, encoding).rstrip("\n") if data else None
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"{path.parent} is not a folder that can be written to.")
    inspection = open_model(model, loading)
    from rich.console import Console

    from offload.decoding import calibration
    from offload.loading.loader import load_model
    from offload.loading.planning import Purpose, plan_load
    from offload.neurons.profile import is_profile

    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_profile(path))):
        raise UsageError(f"{path} exists and is not a profile. Name another --output.")
    inspection.require_text_model()
    blocks = calibration.feed_forwards_of(inspection)
    text = calibration.built_in_text() if text is None else text
    fitted, held_out = calibration.divide_text(inspection.tokenizer, text, tokens)
    with Console(stderr=True).status("Loading") as status:
        calibration.calibrate(inspection, blocks, fitted, path, status.update)
        del inspection
        note(f"Saved {path} ({format_size(path.stat().st_size)}).")
        levels = calibration.levels_for(blocks)
        profiled = open_model(model, replace(loading, profile=path, sparsity=levels[0]))
        loaded = load_model(plan_load(profiled, Purpose.LOAD_AT_ONCE))
        results = calibration.measure_quality(loaded, held_out, levels, status.update)
    if as_json:
        sizes = {"fitted_tokens": fitted.numel(), "held_out_tokens": held_out.numel()}
        emit_json({"profile": str(path), **sizes, "levels": list(map(asdict, results))})
        return
    if not results:  # The load has said why no neuron is skipped.
        return
    emit(f"On {held_out.numel()} held-out tokens:\nSparsity  Perplexity    Cost  Same token")
    for each in results:
        cost = each.perplexity / results[0].perplexity - 1
        perplexity = f"{each.perplexity:>10.3f}  {cost:>+6.1%}"
        emit(f"{each.sparsity:>8}  {perplexity}  {each.same_tokens:>10.1%}")
