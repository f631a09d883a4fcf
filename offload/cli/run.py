import contextlib
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from offload.base.errors import BudgetError, UsageError
from offload.base.sizes import format_size
from offload.cli import common
from offload.cli.common import emit, note
from offload.cli.text import read_text, valid_text

if TYPE_CHECKING:
    from offload.decoding.conversation import Conversation, Reply
    from offload.models.stats import Stats

_ENDINGS = {"length": " (stopped by --max-tokens)", "context": " (the context is full)"}


def run(
    model: common.Model,
    prompt: Annotated[
        str | None,
        Argument(metavar="[PROMPT]", help="Left out: standard input, or a chat in a terminal."),
    ] = None,
    ram: common.Ram = None,
    gpu: common.Gpu = None,
    cxl: common.Cxl = None,
    cxl_nodes: common.CxlNodes = None,
    mirror: common.Mirror = None,
    device: common.Device = "auto",
    max_tokens: Annotated[int, Option("--max-tokens", "-n", min=1, help="For each answer.")] = 512,
    temperature: Annotated[
        float | None,
        Option("--temperature", "--temp", min=0, help="0 is greedy. By default, the model's own."),
    ] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Nucleus sampling.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="Sample from this many; 0 is all.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**63, help="For sampling.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    chat: Annotated[bool, Option("--chat", help="Take each line of input as a turn.")] = False,
    adapter: Annotated[
        str | None, Option(metavar="DIR", help="A PEFT adapter's folder or Hub id.")
    ] = None,
    dtype: common.Dtype = "auto",
    ctx_size: common.CtxSize = None,
    threads: common.Threads = None,
    expert_profile: common.ExpertProfile = None,
    quantize: common.Quantize = None,
    fuse: common.Fuse = True,
    draft: common.Draft = None,
    profile: common.Profile = None,
    sparsity: common.Sparsity = None,
    config: common.Config = None,
    revision: common.Revision = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Answer a prompt, or chat. Text goes to stdout; the plan and the rates go to stderr.

    Example: offload run HuggingFaceTB/SmolLM2-1.7B-Instruct "Why is the sky blue?" --ram 2GB
    """
    common.check_size(ram)
    chat = chat or (prompt is None and sys.stdin.isatty())
    if prompt == "-" or (prompt is None and not chat):
        prompt = read_text(sys.stdin.buffer, "Standard input")
    system = system and valid_text(system)
    if prompt is not None:
        prompt = valid_text(prompt)
        if not prompt.strip():
            raise UsageError("The prompt is empty.")
    opening = common.open_model(
        model,
        ram,
        gpu,
        **common.cxl_options(cxl, cxl_nodes),
        mirror=mirror,
        device=device,
        dtype=dtype,
        ctx_size=ctx_size,
        threads=threads,
        expert_profile=expert_profile,
        quantize=quantize,
        fuse=fuse,
        draft=draft,
        profile=profile,
        sparsity=sparsity,
        config=config,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    import torch

    import offload
    from offload import api
    from offload.decoding.conversation import Conversation, Sampling
    from offload.memory.system import peak_process_bytes
    from offload.training.adapters import require_peft

    if adapter:
        require_peft()  # before the process is measured
    opening.require_text_model()
    conversation = Conversation(opening.tokenizer, opening.context, system, raw)
    if prompt is not None:
        opening.expect_prompt(len(conversation.encode(prompt)))
    plan = opening.plan(loads_next=True)
    note(plan)
    loaded = api.start(opening, adapter)
    sampling = Sampling(max_tokens, temperature, top_p, top_k)
    torch.seed() if seed is None else torch.manual_seed(seed)

    def answer(text: str) -> None:
        before = offload.stats(loaded)
        reply = conversation.ask(loaded, text, sampling, None if as_json else partial(emit, end=""))
        after, peak = offload.stats(loaded), peak_process_bytes()
        if as_json:
            figures = {"peak_rss_bytes": peak, "stats": asdict(after), "plan": asdict(plan)}
            common.emit_json(asdict(reply) | figures)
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
            note("\nStopped." if isinstance(error, KeyboardInterrupt) else f"error: {error}")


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
        common.peak_memory(peak, stats),
        f"VRAM: up to {format_size(stats.gpu_peak_bytes)}." if stats.gpu_peak_bytes else "",
    ]
    return " ".join(filter(None, parts))
