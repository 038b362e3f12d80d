"""The method contract: a method is one typed, decorated function."""

from daskdep.contract.fitted import FittedResult
from daskdep.contract.memory import MemoryEstimate
from daskdep.contract.method import Example, Method, MethodCall, method
from daskdep.contract.outputs import FEATURES, Fit, Output
from daskdep.contract.parameters import (
    NonNegativeFloat,
    NonNegativeInt,
    PerView,
    PositiveFloat,
    PositiveInt,
    expand_per_view,
)

__all__ = [
    "FEATURES",
    "Example",
    "Fit",
    "FittedResult",
    "MemoryEstimate",
    "Method",
    "MethodCall",
    "NonNegativeFloat",
    "NonNegativeInt",
    "Output",
    "PerView",
    "PositiveFloat",
    "PositiveInt",
    "expand_per_view",
    "method",
]
