import contextlib
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from offload.base.errors import BudgetError, UsageError
from offload.base.sizes import format_size
from offload.base.text import read_stream
from offload.cli import flags
from offload.cli.answering import DEFAULT_MAX_TOKENS, AnswerFlags, open_for_answers, valid_text
from offload.cli.groups import AdaptedFlags, tracing_to, with_groups
from offload.cli.output import emit, emit_json, note, peak_memory, printable
from offload.cli.starting import quick_start
from offload.config import Options

if TYPE_CHECKING:
    from offload.chat.messages import Delta
    from offload.decoding.conversation import Conversation, Reply
    from offload.engine.stats import Stats
    from offload.loading.inspection import Inspection
    from offload.loading.planning import Workload

_ENDINGS = {"length": " (the most allowed; see --max-tokens)", "context": " (the context is full)"}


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
    chat: Annotated[bool, Option("--chat", help="Take each line of input as a turn.")] = False,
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
      offload run MODEL --prompts in.jsonl --output out.jsonl
    """
    if prompts or output or columns or answers.batch_size:
        if not (prompts and output) or prompt is not None or chat:
            raise UsageError("A batch takes --prompts FILE and --output FILE, and no other prompt.")
        from offload.cli.prompt_file import answer_file
        from offload.training.data.columns import parse_columns

        mapping = parse_columns(columns)
        with tracing_to(trace):
            return answer_file(
                model, prompts, output, loading, answers, max_tokens, as_json, mapping, encoding
            )
    chat = chat or (prompt is None and sys.stdin.isatty())
    if chat and encoding:
        raise UsageError("A chat is read in the terminal's encoding, so it takes no --encoding.")
    if prompt == "-" or (prompt is None and not chat):
        prompt = read_stream(sys.stdin.buffer, "Standard input", encoding).rstrip("\n")
    if prompt is not None:
        prompt = valid_text(prompt)
        if not prompt.strip():
            raise UsageError("The prompt is empty.")
    with tracing_to(trace), quick_start(model, loading):
        return _converse(model, prompt, chat, loading, answers, max_tokens, as_json, verbose)


def start_conversation(
    inspection: "Inspection", answers: AnswerFlags, prompt: str | None, chat: bool
) -> tuple["Conversation", "Workload"]:
    """Returns the conversation, and the workload of its first prompt. This comes before a plan,
    which counts the memory that the process has by then."""
    import offload.api  # noqa: F401
    from offload.decoding.conversation import Conversation
    from offload.loading.planning import Workload

    template = answers.template(inspection)
    # One prompt for a model without a template is a text to go on with, and no chat.
    is_raw = answers.raw or not (template.exists or chat or answers.system)
    conversation = Conversation(template, answers.system, is_raw)
    tokens = 0 if prompt is None else len(conversation.prompt_for(prompt).ids)
    return conversation, Workload(prompt_tokens=tokens)


def _converse(
    model: str,
    prompt: str | None,
    chat: bool,
    loading: Options,
    answers: AnswerFlags,
    max_tokens: int | None,
    as_json: bool,
    verbose: bool,
) -> None:
    inspection = open_for_answers(model, loading)
    import torch

    from offload import api
    from offload.decoding.batching.batcher import Batcher
    from offload.decoding.conversation import forgets_its_past
    from offload.loading.planning import Purpose, plan_load
    from offload.machine.system import peak_process_bytes

    conversation, workload = start_conversation(inspection, answers, prompt, chat)
    load_plan = plan_load(inspection, Purpose.LOAD_AT_ONCE, workload)
    plan = load_plan.report()
    note(plan)
    costs = load_plan.pass_seconds() if chat and forgets_its_past(inspection.config) else None
    rate = plan.prefill_tokens_per_second
    prompt_seconds = workload.prompt_tokens / rate if rate else 0
    loaded = api.start(replace(load_plan, first_pass_seconds=prompt_seconds))
    conversation.batcher = Batcher(loaded, costs, inspection.context) if costs else None
    sampling = answers.sampling(max_tokens, DEFAULT_MAX_TOKENS)
    torch.seed()  # With --seed, the conversation seeds each turn itself.

    def answer(text: str) -> None:
        before = api.stats(loaded)
        display = (lambda _: None) if as_json else _Display()
        reply = conversation.ask(loaded, text, sampling, display)
        after, peak = api.stats(loaded), peak_process_bytes()
        if as_json:
            figures = {"peak_rss_bytes": peak, "stats": asdict(after), "plan": asdict(plan)}
            emit_json(asdict(reply) | figures)
        else:
            emit("")
            note(_summary(reply, after.bytes_read - before.bytes_read, peak, after))
            if after.experts and before.experts:
                note(f"Experts: {after.experts - before.experts}.")
            if after.speculation and before.speculation:
                note(f"Draft: {after.speculation - before.speculation}.")
            if after.neurons:
                note(f"Neurons: {after.neurons}.")
            if verbose and after.fusion:
                note(after.fusion)

    if prompt is not None:
        answer(prompt)
    if chat:
        _chat(conversation, answer)


class _Display:
    """Reasoning goes to stderr, dimmed in a terminal, so that a pipe gets the answer alone."""

    is_reasoning = False

    def __call__(self, text: "Delta") -> None:
        if text.reasoning:
            dim, plain = ("\033[2m", "\033[0m") if sys.stderr.isatty() else ("", "")
            note(f"{dim}{printable(text.reasoning, sys.stderr)}{plain}", end="")
            self.is_reasoning = True
        if text.content:
            if self.is_reasoning:
                note("\n")
            self.is_reasoning = False
            emit(printable(text.content, sys.stdout), end="")


def _chat(conversation: "Conversation", answer: Callable[[str], None]) -> None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives `input` editing and history.
        note("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    while True:
        try:
            text = valid_text(input(">>> " if is_typed and sys.stdout.isatty() else "")).strip()
        except EOFError:
            return
        if text in ("/exit", "/quit"):
            return
        try:
            if text == "/reset":
                conversation.reset()
            elif text:
                answer(text)
        except (KeyboardInterrupt, UsageError, BudgetError) as error:
            if not is_typed:
                raise
            is_stopped = isinstance(error, KeyboardInterrupt)
            note("\nStopped." if is_stopped else printable(f"error: {error}", sys.stderr))


def _summary(reply: "Reply", bytes_read: int, peak: int, stats: "Stats") -> str:
    rate, count = reply.tokens_per_second, len(reply.token_ids)
    seconds = reply.first_token_seconds + ((count - 1) / rate if rate else 0)
    cached = f" ({reply.cached_tokens} cached)" if reply.cached_tokens else ""
    parts = [
        f"Prompt: {reply.prompt_tokens} tokens{cached} in {reply.first_token_seconds:.2f} s.",
        f"Answer: {count} tokens"
        + (f" at {rate:.3g} tokens/s" if rate else "")
        + f"{_ENDINGS.get(reply.finish_reason, '')}.",
        f"Drive: {format_size(bytes_read / seconds)}/s." if bytes_read else "",
        peak_memory(peak, stats),
        f"VRAM: up to {format_size(stats.gpu_peak_bytes)}." if stats.gpu_peak_bytes else "",
    ]
    return " ".join(filter(None, parts))
