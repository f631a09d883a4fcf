"""What `offload finetune` was asked to do, and the settings that a resumed run must share."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offload.base.errors import UsageError
from offload.cli import flags
from offload.cli.groups import open_model
from offload.cli.training_data import DataRequest
from offload.cli.training_flags import ControlFlags, RunFlags, StepFlags
from offload.config import Effect, Options
from offload.loading.identity import identify_adapter
from offload.loading.inspection import Inspection
from offload.machine.description import Machine
from offload.training.adapters import require_peft
from offload.training.data.corpus import Corpus
from offload.training.lora.stored import read_trainable_config
from offload.training.methods import Method
from offload.training.optimizers.choice import Choice

_BETA = 0.1
# A resumed run may change these load options. A finished one saves again in another --dtype.
_FREE_ON_RESUMING = ("dtype", "trust_remote_code")


@dataclass(frozen=True)
class Request:
    """The flags of `offload finetune`, other than those of loading."""

    model: str
    data: DataRequest
    output: Path
    method: Method
    optimizer: Choice
    step: StepFlags
    controls: ControlFlags
    run: RunFlags

    def __post_init__(self) -> None:
        self.controls.curve()  # An unknown name is refused before the data is read.
        source = Path(self.step.adapter or "").expanduser()
        if self.step.adapter and source.exists() and source.resolve() == self.output.resolve():
            raise UsageError(
                f"--adapter {source} is only read. Choose another --output, or go on with the run "
                "that made it by --resume and more --steps."
            )

    @property
    def lr(self) -> float:
        return self.controls.lr or self.method.learning_rate

    @property
    def beta(self) -> float:
        return self.controls.beta or _BETA

    def settings(self, loading: Options, inspection: Inspection, corpus: Corpus) -> dict[str, Any]:
        """Returns the settings that a resumed run must share."""
        return {
            "model": inspection.checkpoint.fingerprint(),
            "--method": str(self.method),
            "--lora-rank": self.method.rank,
            "--optimizer": self.optimizer.name,
            "--optimizer-rank": self.optimizer.is_projected and self.optimizer.rank,
            "--batch-size": self.step.batch_size,
            "--accumulate": self.step.accumulate,
            **self.optional_settings(loading, inspection),
            "--lr": self.lr,
            "--weight-decay": self.controls.weight_decay,
            "--seq-len": self.step.seq_len,
            "--seed": self.run.seed,
            "data": [corpus.fingerprint, bool(self.run.eval_data)],
        }

    def optional_settings(self, loading: Options, inspection: Inspection) -> dict[str, Any]:
        """Returns those that a run records only where they are not the default, so that the runs
        from before a flag existed still resume."""
        changing = loading.given(Effect.CHANGED)
        settings = {flags.name_of(k): v for k, v in changing.items() if k not in _FREE_ON_RESUMING}
        stored, shape = inspection.adapter, self.method.shape
        own = {
            "--adapter": stored and identify_adapter(stored, loading.trust_remote_code),
            "--lora-targets": shape.targets != ("all",) and ",".join(shape.targets),
            "--lora-expert-rank": shape.expert_rank,
            "--beta": self.method.is_dpo and self.beta,
            "--raw": self.data.is_raw,
        }
        return settings | self.controls.changed() | {k: v for k, v in own.items() if v}

    def command_to_try(self, loading: Options) -> str:
        """Returns a command that runs the result. An adapter records its base's quantization."""
        words = [self._output_argument]
        if self.method.name != "full":
            words = [self.model, "--adapter", *words]
            for name in ("revision", "config"):
                if value := getattr(loading, name):
                    words += [f"--{name}", value]
        if variables := self.data.chat.chat_template_kwargs:
            words += ["--chat-template-kwargs", variables]
        if self.data.is_raw:
            words.append("--raw")
        if loading.trust_remote_code:
            words.append("--trust-remote-code")
        return shlex.join(["offload", "run", *words])

    def command_to_export(self) -> str:
        """Returns a command that writes the result of a GGUF base as a GGUF."""
        folder, is_whole = self._output_argument, self.method.name == "full"
        words = [folder, "--base", self.model] if is_whole else [folder]
        words += ["--output", f"{self.output.resolve()}.gguf"]
        return shlex.join(["offload", "export", *words])

    @property
    def _output_argument(self) -> str:
        folder = str(self.output)
        return f"./{folder}" if folder.startswith("-") else folder


def open_for_training(
    model: str,
    loading: Options,
    method: Method,
    optimizer: Choice | None = None,
    machine: Machine | None = None,
) -> Inspection:
    """Inspects a model as the method needs it, and imports what the plan must count."""
    if optimizer:
        optimizer.prepare()
    if method.name != "full":
        require_peft()
    inspection = open_model(model, replace(loading, train=method.name == "full"), machine)
    inspection.require_text_model()
    if inspection.config.is_encoder_decoder:
        raise UsageError(f"{model} has an encoder. Train it in Python, with offload.load.")
    if inspection.adapter:
        read_trainable_config(inspection.adapter)
    if method.name == "qlora" and not (inspection.quant_types or inspection.parsed.quantization):
        return open_model(model, replace(loading, quantize="nf4"), machine)
    return inspection
