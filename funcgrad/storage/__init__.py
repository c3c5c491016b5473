"""Trees in files, as safetensors or JSON."""

from funcgrad.storage.files import FileError, load, save

__all__ = ["FileError", "load", "save"]
