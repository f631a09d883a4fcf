"""How far a fine-tuning run has come: a bar on a terminal, and otherwise lines."""

import math
import time

from tqdm import tqdm

from offload.cli.output import note
from offload.training.loop import StepReport

_LOG_SECONDS = 30  # the time between lines, where there is no terminal for a bar


class Progress:
    """Shows each step's loss and speed, and lets other notes through."""

    def __init__(self, done: int, steps: int, is_shown: bool) -> None:
        layout = "{n}/{total} {bar} {remaining} left{postfix}"
        self.bar = tqdm(
            initial=done, total=steps, bar_format=layout, disable=None if is_shown else True
        )
        self._steps, self._said = steps, -math.inf

    def show(self, report: StepReport) -> None:
        figures = f"loss {report.loss:.4f}{describe_metrics(report.metrics)}"
        figures += f", {report.tokens / report.seconds:,.0f} tokens/s"
        self.advance("Step", report.step, report.seconds, figures)

    def advance(self, title: str, step: int, seconds: float, figures: str = "") -> None:
        self.bar.set_postfix_str(figures, refresh=False)
        self.bar.update()
        is_due = time.monotonic() - self._said > _LOG_SECONDS or step == self._steps
        if self.bar.disable and is_due:
            left = f"{tqdm.format_interval((self._steps - step) * seconds)} left"
            note(f"{title} {step}/{self._steps}: {', '.join(filter(None, (figures, left)))}")
            self._said = time.monotonic()

    def say(self, text: str) -> None:
        self.bar.clear()
        note(text)
        self.bar.refresh()


def describe_metrics(metrics: dict[str, float]) -> str:
    """Returns an objective's metrics as they follow its loss, each after a comma."""
    return "".join(f", {name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items())
