"""The large mixtures and hybrids."""

from offload.loading.gguf.families.family import Family

FAMILIES: dict[str, Family] = {}
