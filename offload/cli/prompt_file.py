"""Answers a file of prompts, for `run --prompts`."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm
from typer import Exit

from offload.base.errors import CheckpointError, OffloadError, UsageError
from offload.base.sizes import parse_size
from offload.cli.answering import DEFAULT_MAX_TOKENS, AnswerFlags, open_for_answers, start_batch
from offload.cli.batch_origin import origin_of, with_rare_experts
from offload.cli.chat_flags import read_template
from offload.cli.output import emit_json, note, peak_memory
from offload.cli.prompt_cache import PromptCacheFlags
from offload.cli.signals import noting_signals
from offload.config import Options
from offload.machine.system import peak_process_bytes, system_memory
from offload.serving.prompt_rows import PromptFile, row_limit
from offload.serving.row_files import Answers

if TYPE_CHECKING:
    from offload.decoding.batching.batcher import Batcher
    from offload.hybrid.planning.plan import Plan
    from offload.serving.service import Service

_SAMPLING_CHANGED = (
    "An earlier release wrote some of these answers. New rows that are sampled follow today's "
    "rules: the whole generation config applies, and a seed gives other text than it did."
)


def answer_file(
    model: str,
    prompts: Path,
    output: Path,
    loading: Options,
    asked: AnswerFlags,
    max_tokens: int | None,
    as_json: bool,
    columns: Mapping[str, str],
    encoding: str | None,
    caching: PromptCacheFlags,
) -> None:
    memory = system_memory()
    ram = parse_size(loading.ram, "--ram", memory.total) if loading.ram else memory.available
    source = PromptFile(prompts, columns, encoding, row_limit(ram))
    figures: dict[str, object] = {}
    if asked.chat_template and Path(asked.chat_template).is_fifo():  # It can be read only once.
        asked = replace(asked, chat_template=str(read_template(asked.chat_template)))
    with closing(Answers(output, source)) as answers:
        inspection = open_for_answers(model, loading)
        from offload.loading.base_record import base_of
        from offload.loading.loader import download
        from offload.loading.planning import plan_load

        load_plan = None
        if not inspection.is_local:  # A budget that cannot work is refused before the download.
            inspection.tokenizer  # noqa: B018  The plan counts its memory.
            load_plan = plan_load(inspection)
            download(load_plan)
        origin = origin_of(inspection, asked, max_tokens, columns)
        arguments = inspection, asked, max_tokens, DEFAULT_MAX_TOKENS, load_plan
        place, keeps_ended = partial(caching.place_for, inspection), bool(caching.prompt_cache)
        start = cache(partial(start_batch, *arguments, keeps_ended=keeps_ended, prompt_cache=place))
        if loading.quantize and "+" in loading.quantize:
            # Only the loaded copy says which experts are rare. The profile changes with each run.
            base = base_of(start()[0])
            assert base
            origin = with_rare_experts(origin, base.quantization)
        answers.resume(origin)
        if len(answers):
            note(f"{output} has {len(answers)} of the {answers.total} answers.")
        if len(answers) < answers.total:
            if answers.has_version_1:
                note(_SAMPLING_CHANGED)
            figures = _answer(answers, *start())
    if as_json:
        emit_json({"rows": len(answers), "errors": answers.errors} | figures)
    if answers.errors == answers.total:
        raise UsageError(f"No row could be answered. {answers.first_error}")
    if answers.failures:
        raise OffloadError(
            f"The model failed on {answers.failures} of {answers.total} rows, which the same "
            f"command tries again. {answers.first_failure}"
        )
    errors = f", {answers.errors} of them errors" if answers.errors else ""
    note(f"{output} has all {len(answers)} rows{errors}.")


def _answer(
    answers: Answers, loaded: Any, plan: "Plan", service: "Service", batcher: "Batcher"
) -> dict[str, object]:
    import offload
    from offload.serving.rows import answer_rows

    counts, start = batcher.counts, time.perf_counter()
    bar = tqdm(total=answers.total, initial=len(answers), unit="row", disable=None, miniters=0)

    def show() -> None:
        rate = counts.answer_tokens / (time.perf_counter() - start)
        bar.set_postfix_str(f"{len(batcher.active)} at once, {rate:.3g} tokens/s", refresh=False)
        bar.update(len(answers) - bar.n)

    with bar, noting_signals() as signals:
        try:
            answer_rows(answers, service, batcher, signals, show)
        except CheckpointError as error:
            raise CheckpointError(f"{error} {_stopped(answers)}") from error
    seconds, stats, peak = time.perf_counter() - start, offload.stats(loaded), peak_process_bytes()
    note(
        f"Prompts: {counts.prompt_tokens} tokens, and {counts.cached_tokens} more cached. Answers: "
        f"{counts.answer_tokens} tokens, of up to {counts.largest_batch} rows at once. In all: "
        f"{seconds:.1f} s. {peak_memory(peak, stats)}"
    )
    if len(answers) < answers.total and signals:
        note(_stopped(answers))
        raise Exit(128 + signals[0])
    figures = {"seconds": seconds, "peak_rss_bytes": peak, "stats": asdict(stats)}
    return asdict(counts) | figures | {"plan": asdict(plan)}


def _stopped(answers: Answers) -> str:
    return f"Stopped after {len(answers)} of {answers.total} rows. The same command goes on."
