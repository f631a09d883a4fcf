"""What `run` and `serve` share: their flags, and the start of a batch."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from offload.base.errors import UsageError
from offload.cli import common
from offload.cli.text import valid_text

if TYPE_CHECKING:
    from offload.decoding.batching.batcher import Batcher
    from offload.decoding.replies.choosing import Sampling
    from offload.hybrid.plan import Plan
    from offload.models.opening import Opening
    from offload.serving.service import Service


@dataclass
class ModelFlags:
    ram: common.Ram = None
    gpu: common.Gpu = None
    cxl: common.Cxl = None
    cxl_nodes: common.CxlNodes = None
    mirror: common.Mirror = None
    scratch: common.Scratch = None
    device: common.Device = "auto"
    adapter: Annotated[
        str | None, Option(metavar="DIR", help="A PEFT adapter's folder or Hub id.")
    ] = None
    dtype: common.Dtype = "auto"
    ctx_size: common.CtxSize = None
    kv_cache: common.KvCache = None
    threads: common.Threads = None
    expert_profile: common.ExpertProfile = None
    quantize: common.Quantize = None
    fuse: common.Fuse = True
    draft: common.Draft = None
    profile: common.Profile = None
    sparsity: common.Sparsity = None
    config: common.Config = None
    revision: common.Revision = None
    trust_remote_code: common.TrustRemoteCode = False

    def open(self, model: str) -> "Opening":
        own = {key: value for key, value in vars(self).items() if key != "adapter"}
        opening = common.open_model(model, **own | common.cxl_options(self.cxl, self.cxl_nodes))
        if self.adapter:
            from offload.training.adapters import require_peft

            require_peft()  # before the process is measured
        opening.require_text_model()
        return opening


@dataclass
class AnswerFlags:
    temperature: Annotated[
        float | None,
        Option("--temperature", "--temp", min=0, help="0 is greedy. By default, the model's own."),
    ] = None
    top_p: Annotated[float | None, Option(min=0, max=1, help="Nucleus sampling.")] = None
    top_k: Annotated[int | None, Option(min=0, help="Sample from this many; 0 is all.")] = None
    seed: Annotated[int | None, Option(min=0, max=2**63, help="For sampling.")] = None
    system: Annotated[str | None, Option(help="A system prompt.")] = None
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False
    batch_size: Annotated[
        int | None,
        Option(min=1, max=4096, help="The most sequences in a pass. By default, what is fastest."),
    ] = None

    def __post_init__(self) -> None:
        self.system = self.system and valid_text(self.system)

    def sampling(self, max_tokens: int | None) -> "Sampling":
        from offload.decoding.replies.choosing import Sampling

        return Sampling(max_tokens, self.temperature, self.top_p, self.top_k, seed=self.seed)


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """Gives a verb the fields of each dataclass that it takes, as flags."""
    own = inspect.signature(verb).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in own if is_dataclass(each.annotation)
    }
    flags = {name: inspect.signature(kind).parameters for name, kind in groups.items()}

    @functools.wraps(verb)
    def command(**given: Any) -> None:
        for name, kind in groups.items():
            given[name] = kind(**{flag: given.pop(flag) for flag in flags[name]})
        verb(**given)

    listed = [flag for each in own for flag in flags.get(each.name, {"": each}).values()]
    listed = [each.replace(kind=each.KEYWORD_ONLY) for each in listed]
    vars(command)["__signature__"] = inspect.Signature(listed)
    command.__annotations__ = {each.name: each.annotation for each in listed}
    return command


def start_batch(
    opening: "Opening",
    loading: ModelFlags,
    answers: AnswerFlags,
    max_tokens: int | None,
    **options: Any,
) -> tuple[Any, "Plan", "Service", "Batcher"]:
    from offload import api
    from offload.decoding.batching.batcher import Batcher
    from offload.serving.service import Defaults, Service

    if opening.config.is_encoder_decoder:
        raise UsageError(
            f"{opening.folder.name} has an encoder, and so takes one prompt at a time."
        )
    tokenizer = opening.tokenizer
    common.note(plan := opening.plan(loads_next=True))
    costs = opening.pass_seconds()
    model = api.start(opening, loading.adapter)
    defaults = Defaults(answers.sampling(max_tokens), answers.system, answers.raw)
    service = Service(model, tokenizer, opening.context, defaults)
    return (
        model,
        plan,
        service,
        Batcher(model, costs, opening.context, answers.batch_size, **options),
    )
