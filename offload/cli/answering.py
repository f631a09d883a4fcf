"""What `run` and `serve` share: their flags, and the start of a batch."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

from offload.base.errors import UsageError
from offload.base.sizes import format_size
from offload.cli import flags
from offload.cli.adapters import open_named_adapters
from offload.cli.chat_flags import ChatFlags
from offload.cli.groups import open_model
from offload.cli.output import note
from offload.config import Options

if TYPE_CHECKING:
    from offload.chat.sampling import Sampling
    from offload.decoding.batching.batcher import Batcher
    from offload.hybrid.planning.plan import Plan
    from offload.kv_cache.stored.store import PromptCache
    from offload.loading.inspection import Inspection
    from offload.loading.planning import LoadPlan
    from offload.serving.service import Service


DEFAULT_MAX_TOKENS = 512  # of `run`, where neither a flag nor the generation config sets a limit


def valid_text(text: str) -> str:
    """Checks an argument or a typed line, in which Python keeps undecodable bytes as surrogates."""
    if "\0" in text or re.search("[\ud800-\udfff]", text):
        raise UsageError(
            "The prompt is not UTF-8 text. Set the terminal to UTF-8, or send a prompt to standard "
            "input and name its --encoding."
        )
    return text.removeprefix("\ufeff")


def open_for_answers(model: str, loading: Options) -> "Inspection":
    return checked_for_answers(open_model(model, loading))


def checked_for_answers(inspection: "Inspection") -> "Inspection":
    """Refuses a model that does not answer text, or has an unusable adapter."""
    loading = inspection.options
    if loading.adapter:
        from offload.loading.adapter_files import AdapterFiles
        from offload.training.adapters import read_adapter_config

        # This imports PEFT, which must happen before the process is measured.
        for files in filter(None, (inspection.adapter, *AdapterFiles.by_name_in(loading).values())):
            read_adapter_config(files)
    inspection.require_text_model()
    return inspection


@dataclass
class AnswerFlags(ChatFlags):
    """The flags that say how to prompt and sample."""

    temperature: Annotated[
        float | None,
        flags.answering(
            "--temperature", "--temp", min=0, help="0 is greedy. By default, the model's own."
        ),
    ] = None
    top_p: Annotated[float | None, flags.answering(min=0, max=1, help="Nucleus sampling.")] = None
    top_k: Annotated[
        int | None, flags.answering(min=0, help="Sample from this many; 0 is all.")
    ] = None
    seed: Annotated[int | None, flags.answering(min=0, max=2**63, help="For sampling.")] = None
    generation_config: Annotated[
        str | None,
        flags.answering(metavar="JSON", help="""Overrules the model's: '{"num_beams": 1}'."""),
    ] = None
    system: Annotated[str | None, flags.answering(help="A system prompt.")] = None
    raw: Annotated[bool, flags.answering("--raw", help="Do not apply the chat template.")] = False
    batch_size: Annotated[
        int | None,
        flags.answering(
            min=1, max=4096, help="The most sequences in a pass. By default, what is fastest."
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.system:
            self.system = valid_text(self.system)
        ends = self._settings.get("eos_token_id") or []
        if not all(type(e) is int and e >= 0 for e in (ends if isinstance(ends, list) else [ends])):
            raise UsageError("The eos_token_id of --generation-config is a token's id, or a list.")
        if self.raw and (self.chat_template or self.chat_template_kwargs):
            raise UsageError("With --raw there is no chat template to choose or to set.")

    @property
    def _settings(self) -> dict[str, Any]:
        return flags.parse_object(self.generation_config, "--generation-config")

    def _generation_config(self, inspection: "Inspection") -> Any:
        if "eos_token_id" in self._settings:
            return SimpleNamespace(eos_token_id=self._settings["eos_token_id"])
        return inspection.generation_config

    def sampling(self, max_tokens: int | None, default_max_tokens: int | None) -> "Sampling":
        from offload.chat.sampling import Sampling

        return Sampling(
            max_tokens,
            self.temperature,
            self.top_p,
            self.top_k,
            seed=self.seed,
            generation_config=self._settings,
            default_max_tokens=default_max_tokens,
        )


def start_batch(
    inspection: "Inspection",
    answers: AnswerFlags,
    max_tokens: int | None,
    default_max_tokens: int | None = None,
    load_plan: "LoadPlan | None" = None,
    prefix_bytes: int | None = None,
    keeps_ended: bool = True,
    prompt_cache: "Callable[[Any], PromptCache | None]" = lambda _: None,
) -> tuple[Any, "Plan", "Service", "Batcher"]:
    """Loads the model for batched answers. It is planned here, unless a download needed a plan.
    `prompt_cache` takes the loaded model, and says where its prefixes are stored."""
    from offload import api
    from offload.decoding.batching.batcher import Batcher
    from offload.decoding.batching.eligibility import require_batchable
    from offload.decoding.batching.reuse import ReuseSettings
    from offload.loading.planning import plan_load
    from offload.serving.service import Defaults, ServedAdapter, Service
    from offload.training.lora_loading import load_loras

    require_batchable(inspection.name, inspection.config)
    named = open_named_adapters(inspection, answers)
    template = answers.template(inspection)
    for own in (template, *(each.template for each in named.values())):
        own.images.open_early()
    load_plan = load_plan or plan_load(inspection)
    plan, costs = load_plan.report(), load_plan.pass_seconds()
    note(plan)
    model = api.start(load_plan)
    if named:
        nbytes = load_loras(model, {name: each.stored for name, each in named.items()})
        note(f"Adapters: {', '.join(named)}. They take {format_size(nbytes)} of the budget.")
    sampling = answers.sampling(max_tokens, default_max_tokens)
    defaults = Defaults(sampling, answers.system, answers.raw)
    turn_ends = template.usual_end_tokens.union(
        *(e.template.usual_end_tokens for e in named.values())
    )
    settings = ReuseSettings(prefix_bytes, keeps_ended, frozenset(turn_ends), prompt_cache(model))
    batcher = Batcher(model, costs, inspection.context, answers.batch_size, settings)
    shared, adapters = (defaults, batcher.memory), {}
    for name, each in named.items():
        served = ServedAdapter(name, each.digest)
        adapters[name] = Service(each.view_of(model), each.template, *shared, adapter=served)
    service = Service(model, template, *shared, (inspection.name, inspection.model), adapters)
    return model, plan, service, batcher
