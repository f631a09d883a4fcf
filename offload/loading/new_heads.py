"""Decides which tensors of a model may start at random: only a head's that the user asked for."""

from typing import Any, NamedTuple

from offload.config import Options

# These settings of a config describe a head, so they go to whichever sub-config builds it.
_SETTINGS = ("num_labels", "id2label", "label2id", "problem_type", "pad_token_id")


class NewHead(NamedTuple):
    """The ways in which the user has asked for a head that the checkpoint does not have."""

    may_be_missing: bool = False  # `model_class` is not the class that saved the checkpoint
    may_be_mismatched: bool = False  # `ignore_mismatched_sizes`

    @classmethod
    def of(cls, options: Options, model_class: Any, saved_by: list[str] | None) -> "NewHead":
        is_other = options.model_class is not None and model_class.__name__ not in (saved_by or ())
        return cls(is_other, options.ignore_mismatched_sizes)

    def keys(self, model: Any, missing: set[str], mismatched: set[str]) -> frozenset[str]:
        """Returns those of these tensors that may start at random."""
        asked = missing if self.may_be_missing else set()
        asked = asked | mismatched if self.may_be_mismatched else asked
        return frozenset(key for key in asked if is_of_head(model, key))


def has_task_head(model: Any) -> bool:
    """Whether it puts a head on a base model, other than the one that predicts tokens for
    `generate`. Nobody asks for that one to be random by naming a class."""
    return model.base_model is not model and not model.can_generate()


def is_of_head(model: Any, key: str) -> bool:
    """Encoders keep a part of their head, the pooler, in the base model."""
    base = model.base_model_prefix
    is_outside = not key.startswith(f"{base}.") or key.startswith(f"{base}.pooler.")
    return is_outside and has_task_head(model)


def settings_of_head(overrides: dict[str, Any], config: Any) -> dict[str, Any]:
    """Returns the overrides that describe a head, as far as this config has them."""
    return {k: v for k, v in overrides.items() if k in _SETTINGS and hasattr(config, k)}
