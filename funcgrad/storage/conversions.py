"""How to turn a file that `load` does not read into one that it does."""

from pathlib import Path

_PYTORCH = """If PyTorch wrote it, convert it with:
    import torch, safetensors.torch
    state = torch.load({old!r}, map_location="cpu", weights_only=True)
    # If this is a checkpoint that holds more than weights, pick those out, as in state = state["state_dict"].
    safetensors.torch.save_file({{name: x.contiguous().clone() for name, x in state.items()}}, {new!r})"""
_PICKLE = """Unpickling can run any code. If you trust the file, convert it with:
    import pathlib, pickle, funcgrad as fg
    fg.save({new!r}, pickle.loads(pathlib.Path({old!r}).read_bytes()))"""
_NUMPY = "Convert it with:\n    import numpy as np, funcgrad as fg\n    fg.save({new!r}, "
_OTHER = "To convert it, read it into a dict of NumPy arrays with the library that wrote it, and pass that to fg.save"

_RECIPES = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".tar"), _PYTORCH),
    **dict.fromkeys((".pkl", ".pickle"), _PICKLE),
    ".npz": _NUMPY + "dict(np.load({old!r})))",
    ".npy": _NUMPY + '{{"array": np.load({old!r})}})',
}


def advice(path: Path) -> str:
    recipe = _RECIPES.get(path.suffix.lower(), _OTHER)
    return recipe.format(old=str(path), new=str(path.parent / f"{path.stem}.safetensors"))
