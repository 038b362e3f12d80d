"""Find what paired data sets share. `daskdep.registry` lists the public names."""

import importlib

from daskdep.registry import API_MODULES, METHOD_MODULES

__version__ = "0.2.0"

_MODULES = API_MODULES | METHOD_MODULES
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'daskdep' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
