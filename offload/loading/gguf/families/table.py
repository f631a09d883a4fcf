"""Gathers the `FAMILIES` of every module in this package."""

import importlib
import pkgutil

import transformers

from offload.base.errors import CheckpointError
from offload.loading.gguf import families
from offload.loading.gguf.families.family import Family
from offload.loading.gguf.metadata import Metadata


def tables() -> list[dict[str, Family]]:
    modules = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    others = (importlib.import_module(each.name) for each in modules if each.name != __name__)
    return [each.FAMILIES for each in others if hasattr(each, "FAMILIES")]


FAMILIES = {name: family for table in tables() for name, family in table.items()}


def family_of(metadata: Metadata) -> Family:
    if (family := FAMILIES.get(metadata.architecture)) is None:
        raise CheckpointError(
            f"{metadata.name} has the architecture {metadata.architecture!r}. Either transformers "
            f"{transformers.__version__} lacks it, or offload does not know how llama.cpp converts "
            "it, so config= (--config) cannot help. Use the model's safetensors, with quantize= "
            "(--quantize) if need be, and with trust_remote_code=True (--trust-remote-code) if "
            "they come with their own code. Or run this file in llama.cpp."
        )
    return family
