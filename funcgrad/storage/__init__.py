"""Trees in files, as safetensors or JSON."""

from funcgrad.storage.files import load, save

__all__ = ["load", "save"]
