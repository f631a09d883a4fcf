import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from offload.base.errors import BudgetError, OffloadError, UsageError
from offload.base.sizes import MB
from offload.cli import flags
from offload.cli.answering import AnswerFlags
from offload.cli.groups import ModelFlags, open_model, with_groups
from offload.cli.output import emit, emit_json, note, printable
from offload.cli.run import start_conversation
from offload.cli.starting import quick_start
from offload.cli.training_flags import ControlFlags, StepFlags, read_method, read_optimizer
from offload.config import Group, Options

if TYPE_CHECKING:
    from offload.loading.inspection import Inspection
    from offload.loading.planning import Workload
    from offload.machine.description import Machine

_Shown = tuple[dict[str, Any], str]  # for --json, and as text


@with_groups
def plan(
    model: flags.Model,
    *,
    ram: Annotated[
        str | None,
        flags.memory(
            metavar="SIZE",
            help="The most for the whole process: 2GB, 1.5GiB, 60%. By default, what is free. "
            "Several are compared: 16GB,32GB.",
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        flags.memory(
            metavar="SIZE",
            help="The most VRAM: 8GB, 60%; 0 is the CPU only. By default, what is free. Several "
            "are compared: 0,8GB.",
        ),
    ] = None,
    loading: Annotated[ModelFlags, Group.IMAGES],
    machine: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Plan for another machine: a card in a typical host, such as rtx3090 or "
            "rtx4060ti-16gb; laptop-8gb; cxl-server; or a file from `probe --save`.",
        ),
    ] = None,
    drive: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="With --machine: what its drive reads in a second, such as 12GB."
        ),
    ] = None,
    ram_speed: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="With --machine: its RAM, such as DDR5-6000 (two channels) or 8xDDR4-3200, or "
            "what it reads in a second.",
        ),
    ] = None,
    cores: Annotated[
        int | None, Option(min=1, max=4096, metavar="N", help="With --machine: its CPU's cores.")
    ] = None,
    pcie: Annotated[
        str | None, Option(metavar="SLOT", help="With --machine: its card's slot, such as 3.0x16.")
    ] = None,
    train: Annotated[
        bool, flags.training("--train", help="Plan `finetune`, with these flags.")
    ] = False,
    step: StepFlags,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Say what would live where, and how fast it would run. Reads no weights.

    A repository or a folder of several GGUF models has them all ranked.

    \b
    Examples:
      offload plan HuggingFaceTB/SmolLM2-1.7B-Instruct --ram 2GB
      offload plan Qwen/Qwen3-30B-A3B --machine rtx3090 --ram 64GB
      offload plan unsloth/Qwen3-30B-A3B-GGUF --ram 16GB,32GB
      offload plan MODEL --train --method lora
    """
    choices = list(product(_sizes(ram, "--ram"), _sizes(gpu, "--gpu")))
    if train and len(choices) > 1:
        raise UsageError("--train plans for one budget of RAM, and one of VRAM.")
    if train and (loading.mmproj or loading.image_pixels):
        raise UsageError("`finetune` takes no images, so --train has no flags for them.")
    if step.adapter is not None and not train:
        raise UsageError("`plan` takes --adapter only with --train.")
    loading = replace(loading, ram=choices[0][0], gpu=choices[0][1])
    described = _described(machine, drive, ram_speed, cores, pcie)
    if train:
        figures, text = _plan_training(model, loading, step, described, machine)
    else:
        with quick_start(model, loading, loads=False):
            figures, text = _plan_answers(model, loading, described, choices)
    if as_json:
        emit_json(figures)
    else:
        emit(printable(text, sys.stdout))


def _sizes(listed: str | None, flag: str) -> list[str | None]:
    if listed is None:
        return [None]
    sizes = [each.strip() for each in listed.split(",")]
    for size in sizes:
        flags.check_size(size, flag)
        # In 1,5GB the comma is a decimal one, and would make a budget of one byte.
        if len(sizes) > 1 and size.isdigit() and 0 < int(size) < MB:
            raise UsageError(f"{flag} takes sizes with their units, such as 1.5GB or 16GB,32GB.")
    return list(dict.fromkeys(sizes))


def _plan_training(
    model: str, loading: Options, step: StepFlags, machine: "Machine | None", name: str | None
) -> _Shown:
    """`name` is the value of --machine."""
    from offload.cli.training_request import open_for_training
    from offload.hybrid.planning.plan import describe_busy_probe
    from offload.loading.planning import Purpose, Workload, plan_load
    from offload.machine.probes.disturbance import collecting_disturbances
    from offload.training.plan import plan_training

    method, choice = read_method(step, ControlFlags()), read_optimizer(step, ControlFlags())
    loading = replace(loading, adapter=step.adapter)
    batch = method.sequences * step.batch_size, step.seq_len, step.accumulate
    with collecting_disturbances() as disturbances:
        inspection = open_for_training(model, loading, method, choice, machine)
        method = replace(method, stored=inspection.adapter)
        load_plan = plan_load(inspection, Purpose.SHOW, Workload(has_gradients=True))
        planned = replace(plan_training(load_plan, method, *batch, choice), steps=step.steps)
    busy = machine.rates.busy_cores if machine else disturbances.used
    figures = {"step_seconds": planned.step_seconds, "bottleneck": planned.bottleneck}
    text = f"{planned}\n{describe_busy_probe(busy, name)}" if busy else str(planned)
    return asdict(planned) | figures | {"busy_cores": busy}, text


def _plan_answers(
    model: str,
    loading: Options,
    machine: "Machine | None",
    sizes: list[tuple[str | None, str | None]],
) -> _Shown:
    from offload.cli.ranking import ranking_as_json, ranking_as_text
    from offload.loading.comparing import Budgets, compare_budgets, compare_quantizations
    from offload.loading.options import hub_options, parse_options
    from offload.storage.checkpoint import LocatedName, locate, weight_filenames
    from offload.storage.quantizations import list_quantizations

    choices = [Budgets(*each) for each in sizes]
    for each in choices:  # Bad options are refused before the Hub is asked.
        parse_options(each.applied_to(loading))
    name = LocatedName(model, locate(model, hub_options(loading)))
    filenames = weight_filenames(loading.variant, loading.use_safetensors)
    models = [] if loading.gguf_file else list_quantizations(name, filenames)
    inspect = partial(open_model, options=loading, machine=machine)
    if len(models) > 1:
        note(f"Reading the headers of {len(models)} quantizations.")
        candidates = compare_quantizations(models, inspect, choices)
    elif len(choices) > 1:
        inspection = inspect(name)
        candidates = compare_budgets(inspection, choices, _first_prompt(inspection))
    else:
        return _plan_one(partial(inspect, name))
    if not any(each.plan for each in candidates):
        errors = [each.error for each in candidates if each.error]
        raise next((each for each in errors if isinstance(each, BudgetError)), errors[0])
    return ranking_as_json(model, candidates), ranking_as_text(model, candidates)


def _plan_one(inspect: Callable[[], "Inspection"]) -> _Shown:
    from offload.cli.ranking import describe_outlook
    from offload.loading.comparing import outlook_for
    from offload.loading.planning import Purpose, plan_load
    from offload.machine.probes.disturbance import collecting_disturbances

    with collecting_disturbances() as disturbances:  # CXL and mirrors are probed too.
        inspection = inspect()
        load_plan = plan_load(inspection, Purpose.SHOW, _first_prompt(inspection))
        result, outlook = load_plan.report(), outlook_for(load_plan)
    result = replace(result, busy_cores=disturbances.used or result.busy_cores)
    *placement, speed = str(result).splitlines()
    text = "\n".join([*placement, *describe_outlook(outlook, result), speed])
    return asdict(result) | asdict(outlook), text


def _first_prompt(inspection: "Inspection") -> "Workload | None":
    """Reads the tokenizer and the template as `run` does, so that both name the same budget."""
    with suppress(OffloadError):  # A model that `run` cannot take still has a plan.
        inspection.require_text_model()
        return start_conversation(inspection, AnswerFlags(), "Hello.", chat=False)[1]
    return None


def _described(
    name: str | None, drive: str | None, ram_speed: str | None, cores: int | None, pcie: str | None
) -> "Machine | None":
    if name is None:
        changes = {"--drive": drive, "--ram-speed": ram_speed, "--cores": cores, "--pcie": pcie}
        if given := [flag for flag, value in changes.items() if value is not None]:
            raise UsageError(f"{given[0]} changes the machine of --machine, so name one.")
        return None
    from offload.machine import upgrades
    from offload.machine.description import read_machine

    machine = read_machine(name)
    if cores is not None:  # The cores bound the RAM's rate, which bounds the link's.
        machine = upgrades.with_cores(machine, cores)
    if ram_speed is not None:
        machine = upgrades.with_ram_speed(machine, ram_speed)
    if pcie is not None:
        machine = upgrades.with_pcie(machine, pcie)
    return machine if drive is None else upgrades.with_drive(machine, drive)
