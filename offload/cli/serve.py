import os
import socket
from dataclasses import replace
from functools import partial
from typing import Annotated

from typer import Option

from offload.base.errors import UsageError
from offload.base.sizes import parse_size
from offload.cli import flags
from offload.cli.answering import AnswerFlags, checked_for_answers, start_batch
from offload.cli.embedding import is_embedding_model, start_embedding
from offload.cli.groups import AdaptedFlags, open_model, tracing_to, with_groups
from offload.cli.output import emit_json, note
from offload.cli.prompt_cache import PromptCacheFlags
from offload.cli.signals import noting_signals
from offload.cli.starting import quick_start
from offload.config import AUTO_MMPROJ


@with_groups
def serve(
    model: flags.Model,
    *,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            help="That clients must give; repeat it for several. By default, $OFFLOAD_API_KEY.",
        ),
    ] = None,
    alias: Annotated[str | None, Option(metavar="NAME", help="The model's, for clients.")] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A web page that may use it, such as http://localhost:3000."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name of it, as behind a proxy.")
    ] = None,
    queue: Annotated[int, Option(min=1, help="The most sequences that may wait.")] = 256,
    prefix_cache: Annotated[
        str | None,
        Option(metavar="SIZE", help="Of earlier requests' keys; 0 is none. By default, up to 8GB."),
    ] = None,
    caching: PromptCacheFlags,
    loading: AdaptedFlags,
    max_tokens: Annotated[
        int | None,
        flags.answering(
            "--max-tokens", "-n", min=1, help="Where a request gives none. By default, any."
        ),
    ] = None,
    answers: AnswerFlags,
    trace: flags.Trace = None,
    as_json: Annotated[bool, Option("--json", help="When ready, print one JSON object.")] = False,
    verbose: flags.Verbose = False,
) -> None:
    """Answer OpenAI's and Anthropic's APIs, for agents, editors, chat pages and scripts.

    \b
    Examples:
      offload serve HuggingFaceTB/SmolLM2-1.7B-Instruct --port 8000 --ram 2GB
      offload serve MODEL --adapter tuned --host 0.0.0.0 --api-key KEY
      offload serve MODEL --adapter sql=tuned-sql --adapter support=tuned-support
    """
    loading = replace(loading, mmproj=loading.mmproj or AUTO_MMPROJ)
    prefix_bytes = None if prefix_cache is None else parse_size(prefix_cache, "--prefix-cache")
    if prefix_bytes == 0 and (caching.prompt_cache or caching.prefill):
        raise UsageError("--prompt-cache and --prefill need a --prefix-cache above 0.")
    # The variable is read here, since typer would split a key that has spaces into several.
    given = api_key or filter(None, [os.environ.get("OFFLOAD_API_KEY")])
    if not all(keys := [each.strip() for each in given]):
        raise UsageError("--api-key is empty.")
    if isinstance(loading.adapter, dict) and alias in loading.adapter:
        raise UsageError(f"{alias} is the --alias of the base. Give the adapter another name.")
    with _bind(host, port) as listener, tracing_to(trace), quick_start(model, loading):
        try:
            from offload.serving import guards, server, stderr
        except ModuleNotFoundError as error:
            raise UsageError(f"serve needs {error.name}: pip install 'offload[serve]'") from None
        inspection = open_model(model, loading)
        if is_embedding_model(inspection):
            if caching.prompt_cache or caching.prefill:
                raise UsageError("An embedding model takes no --prompt-cache and no --prefill.")
            loaded, service, batcher = start_embedding(inspection, answers.batch_size)
        else:
            inspection = checked_for_answers(inspection)
            place = partial(caching.place_for, inspection)
            loaded, _, service, batcher = start_batch(
                inspection, answers, max_tokens, prefix_bytes=prefix_bytes, prompt_cache=place
            )
            caching.warm(service, batcher)
        address, port = listener.getsockname()[:2]
        access = guards.Access(
            guards.is_loopback(address),
            keys,
            [each.rstrip("/") for each in allow_origin or ()],
            [each.lower() for each in (host, *(allow_host or ()))],
        )
        if not (access.is_on_loopback or keys):
            note("Anyone who can reach this machine may use the model. --api-key limits that.")
        names = [*filter(None, (alias, inspection.name, model))]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        with noting_signals() as signals, stderr.guarding_stderr(verbose):
            listener.listen()
            note(f"Serving {names[0]} at {url}")
            if as_json:
                emit_json({"url": url, "model": names[0]})
            server.serve(loaded, names, service, batcher, listener, access, queue, signals, note)


def _bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model is loaded, so that one in use is found at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host.strip("[]") or "127.0.0.1", port))
    except (OSError, TypeError) as error:
        listener.close()
        why = getattr(error, "strerror", None) or error
        raise UsageError(
            f"{host}:{port} cannot be used: {why}. Try another --port or --host."
        ) from None
    return listener
