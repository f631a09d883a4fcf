"""Makes transformers' processors without their parts for video and sound, which need packages that
images do not."""

from typing import Any

_FOR_IMAGES = ("image_processor", "tokenizer")


class _Absent(str):
    """Stands for a part of a processor. None would have transformers load that part, and anything
    else must go into the JSON that it logs."""


def for_images_only(processor_class: Any) -> tuple[Any, dict[str, Any]]:
    """Returns a subclass, and the keywords that make one without the other parts."""

    def check(self: Any, name: str, part: Any) -> Any:
        if isinstance(part, _Absent):
            return _Absent
        return processor_class.check_argument_for_proper_class(self, name, part)

    members = {"check_argument_for_proper_class": check, "__module__": processor_class.__module__}
    others = (name for name in processor_class.get_attributes() if name not in _FOR_IMAGES)
    subclass = type(processor_class.__name__, (processor_class,), members)
    return subclass, {name: _Absent(name) for name in others}
