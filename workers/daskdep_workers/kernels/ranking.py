"""Selection among values that may be tied up to rounding error."""

import numpy as np

TIE_TOLERANCE = 1e-10


def find_first_maximum(values: np.ndarray) -> int:
    """Return the first index of the maximum, so that rounding does not break exact ties."""
    return int(np.argmax(values >= values.max() - TIE_TOLERANCE * abs(values.max())))
