from gpu.conftest import force, gpu

__all__ = ["force", "gpu"]
