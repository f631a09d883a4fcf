"""The `run` command: its flags, and the load that comes before the first answer."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from offload.base.errors import UsageError
from offload.base.text import read_stream
from offload.chat.images.files import read_image
from offload.cli import flags
from offload.cli.answering import (
    DEFAULT_MAX_TOKENS,
    AnswerFlags,
    open_for_answers,
    start_batch,
    valid_text,
)
from offload.cli.chat.history import HistoryFile
from offload.cli.groups import AdaptedFlags, tracing_to, with_groups
from offload.cli.output import note
from offload.cli.prompt_cache import PromptCacheFlags
from offload.cli.responder import Responder
from offload.cli.starting import quick_start
from offload.config import AUTO_MMPROJ

if TYPE_CHECKING:
    from offload.decoding.conversation import Conversation
    from offload.loading.inspection import Inspection
    from offload.loading.planning import Workload


@with_groups
def run(
    model: flags.Model,
    prompt: Annotated[
        str | None,
        Argument(metavar="[PROMPT]", help="Left out: standard input, or a chat in a terminal."),
    ] = None,
    *,
    loading: AdaptedFlags,
    max_tokens: Annotated[
        int | None,
        flags.answering(
            "--max-tokens",
            "-n",
            min=1,
            help="For each answer. By default the model's limit, or 512.",
        ),
    ] = None,
    answers: AnswerFlags,
    caching: PromptCacheFlags,
    chat: Annotated[bool, Option("--chat", help="Take each line of input as a turn.")] = False,
    image: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A picture for the first question. Repeat it for several."),
    ] = None,
    history: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep what you type in a chat, to recall it in the next."),
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="A batch: rows with `prompt` or `messages`.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="For the batch. It resumes.")
    ] = None,
    columns: flags.Columns = None,
    encoding: flags.Encoding = None,
    trace: flags.Trace = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Answer a prompt, or chat. Text goes to stdout; the plan and the rates go to stderr.

    \b
    Examples:
      offload run HuggingFaceTB/SmolLM2-1.7B-Instruct "Why is the sky blue?" --ram 2GB
      offload run model.Q4_K_M.gguf
      offload run MODEL "What is this?" --image photo.jpg
      offload run MODEL --prompts in.jsonl --output out.jsonl
    """
    if caching.prefill:
        others = prompt is not None, chat, image, history, prompts, output
        if any(others) or not caching.prompt_cache:
            raise UsageError("run takes --prefill FILE with --prompt-cache DIR, and no prompt.")
        # It loads what `serve` does, since a GGUF's projector is part of the model's identity.
        loading = replace(loading, mmproj=loading.mmproj or AUTO_MMPROJ)
        with tracing_to(trace), quick_start(model, loading):
            inspection = open_for_answers(model, loading)
            place = partial(caching.place_for, inspection)
            _, _, service, batcher = start_batch(inspection, answers, None, prompt_cache=place)
            return caching.warm(service, batcher)
    if prompts or output or columns or answers.batch_size:
        if not (prompts and output) or prompt is not None or chat or history or image:
            raise UsageError("A batch takes --prompts FILE and --output FILE, and no other prompt.")
        from offload.cli.prompt_file import answer_file
        from offload.training.data.columns import parse_columns

        mapping = parse_columns(columns)
        with tracing_to(trace):
            return answer_file(
                model,
                prompts,
                output,
                loading,
                answers,
                max_tokens,
                as_json,
                mapping,
                encoding,
                caching,
            )
    if isinstance(loading.adapter, dict):
        raise UsageError("Adapters have names only in serve and with --prompts. Use --adapter DIR.")
    chat = chat or (prompt is None and sys.stdin.isatty())
    if chat and encoding:
        raise UsageError("A chat is read in the terminal's encoding, so it takes no --encoding.")
    if history and not (chat and sys.stdin.isatty()):
        raise UsageError("--history is for a chat that is typed in a terminal.")
    history_file = HistoryFile(history) if history else None
    if prompt == "-" or (prompt is None and not chat):
        prompt = read_stream(sys.stdin.buffer, "Standard input", encoding).rstrip("\n")
    if prompt is not None:
        prompt = valid_text(prompt)
        if not prompt.strip():
            raise UsageError("The prompt is empty.")
    images = [read_image(each) for each in image or ()]
    if images:
        loading = replace(loading, mmproj=loading.mmproj or AUTO_MMPROJ)
    with tracing_to(trace), quick_start(model, loading):
        inspection = open_for_answers(model, loading)
        load = partial(
            _load, inspection, prompt, images, chat, answers, caching, max_tokens, as_json, verbose
        )
        if chat:
            from offload.cli.chat.loop import hold_chat

            hold_chat(load, model, prompt, history_file)
        else:
            load().answer(prompt or "")


def start_conversation(
    inspection: "Inspection",
    answers: AnswerFlags,
    prompt: str | None,
    chat: bool,
    images: Sequence[str] = (),
) -> tuple["Conversation", "Workload"]:
    """Returns the conversation, and the workload of its first prompt. This comes before a plan,
    which counts the memory that the process has by then."""
    import offload.api  # noqa: F401
    from offload.decoding.conversation import Conversation
    from offload.loading.planning import Workload

    template = answers.template(inspection)
    # One prompt for a model without a template is a text to go on with, and no chat.
    is_raw = answers.raw or not (template.exists or chat or answers.system or images)
    conversation = Conversation(template, answers.system, is_raw)
    if images:
        conversation.attach([*images])
    tokens = 0 if prompt is None else len(conversation.prompt_for(prompt).ids)
    return conversation, Workload(prompt_tokens=tokens)


def _load(
    inspection: "Inspection",
    prompt: str | None,
    images: list[str],
    chat: bool,
    answers: AnswerFlags,
    caching: PromptCacheFlags,
    max_tokens: int | None,
    as_json: bool,
    verbose: bool,
) -> Responder:
    import torch

    from offload import api
    from offload.decoding.batching.batcher import Batcher
    from offload.decoding.batching.eligibility import require_batchable
    from offload.decoding.batching.reuse import ReuseSettings
    from offload.decoding.conversation import forgets_its_past
    from offload.integrations.vision import placeholder_of
    from offload.loading.planning import Purpose, plan_load

    if caching.prompt_cache:
        require_batchable(inspection.name, inspection.config)
    conversation, workload = start_conversation(inspection, answers, prompt, chat, images)
    load_plan = plan_load(inspection, Purpose.LOAD_AT_ONCE, workload)
    plan = load_plan.report()
    note(plan)
    has_tower = placeholder_of(inspection.config) is not None  # Only a batch reads images.
    needs_batch = images or (chat and (has_tower or forgets_its_past(inspection.config)))
    costs = load_plan.pass_seconds() if needs_batch or caching.prompt_cache else None
    rate = plan.prefill_tokens_per_second
    prompt_seconds = workload.prompt_tokens / rate if rate else 0
    loaded = api.start(replace(load_plan, first_pass_seconds=prompt_seconds))
    if costs:
        reusing = ReuseSettings(
            turn_ends=conversation.turn_ends, prompt_cache=caching.place_for(inspection, loaded)
        )
        conversation.batcher = Batcher(loaded, costs, inspection.context, reusing=reusing)
    sampling = answers.sampling(max_tokens, DEFAULT_MAX_TOKENS)
    torch.seed()  # With --seed, the conversation seeds each turn itself.
    is_watched = chat and sys.stdin.isatty()
    return Responder(loaded, conversation, sampling, plan, as_json, verbose, is_watched)
