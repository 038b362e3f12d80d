"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from daskdep_storage.errors import InputError


def import_optional(module: str, package: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that names the `package` to install."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs {package}. Install it: pip install {package}") from None
