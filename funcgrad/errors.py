"""The errors that funcgrad raises. Each is also the built-in error that NumPy would raise in its place."""

from funcgrad.core.errors import (
    ArgumentError,
    CompileWarning,
    ConvergenceError,
    ConversionError,
    DensityError,
    EscapedTracerError,
    FileError,
    FuncgradError,
    FuncgradWarning,
    NaNError,
    OverwriteError,
    RuleError,
    ShapeError,
    StateWarning,
    TracingError,
    TracingWarning,
)

__all__ = [
    "ArgumentError",
    "CompileWarning",
    "ConvergenceError",
    "ConversionError",
    "DensityError",
    "EscapedTracerError",
    "FileError",
    "FuncgradError",
    "FuncgradWarning",
    "NaNError",
    "OverwriteError",
    "RuleError",
    "ShapeError",
    "StateWarning",
    "TracingError",
    "TracingWarning",
]
