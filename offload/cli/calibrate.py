import os
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from offload.base.errors import UsageError
from offload.base.sizes import format_size
from offload.cli import common
from offload.cli.text import read_text, valid_text


def calibrate(
    model: common.Model,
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
    ram: common.Ram = None,
    gpu: common.Gpu = None,
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    threads: common.Threads = None,
    config: common.Config = None,
    revision: common.Revision = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Make a profile of a model's neurons, for --profile and --sparsity.

    Example: offload calibrate HuggingFaceTB/SmolLM2-1.7B-Instruct --output smol.profile
    """
    name = re.sub(r"[^\w.-]+", "-", os.path.basename(os.path.abspath(model)))
    path, text = (output or Path(f"{name}.profile")).expanduser(), None
    if data:
        try:
            with data.open("rb") as stream:
                text = valid_text(read_text(stream, str(data)), str(data))
        except OSError as error:
            raise UsageError(f"Cannot read {data}: {error.strerror}.") from None
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"{path.parent} is not a folder that can be written to.")
    open_model = partial(
        common.open_model,
        model,
        ram,
        gpu,
        device=device,
        dtype=dtype,
        threads=threads,
        config=config,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    opening = open_model()
    from rich.console import Console

    from offload.decoding import calibration
    from offload.neurons.profile import is_profile

    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_profile(path))):
        raise UsageError(f"{path} exists and is not a profile. Name another --output.")
    opening.require_text_model()
    blocks = opening.feed_forwards()
    text = calibration.built_in_text() if text is None else text
    fitted, held_out = calibration.divide_text(opening.tokenizer, text, tokens)
    with Console(stderr=True).status("Loading") as status:
        calibration.calibrate(opening, blocks, fitted, path, status.update)
        del opening
        common.note(f"Saved {path} ({format_size(path.stat().st_size)}).")
        levels = calibration.levels_for(blocks)
        loaded = open_model(profile=path, sparsity=levels[0]).load()
        results = calibration.measure_quality(loaded, held_out, levels, status.update)
    if as_json:
        sizes = {"fitted_tokens": fitted.numel(), "held_out_tokens": held_out.numel()}
        common.emit_json({"profile": str(path), **sizes, "levels": list(map(asdict, results))})
        return
    common.emit(f"On {held_out.numel()} held-out tokens:\nSparsity  Perplexity    Cost  Same token")
    for each in results:
        cost = each.perplexity / results[0].perplexity - 1
        perplexity = f"{each.perplexity:>10.3f}  {cost:>+6.1%}"
        common.emit(f"{each.sparsity:>8}  {perplexity}  {each.same_tokens:>10.1%}")
