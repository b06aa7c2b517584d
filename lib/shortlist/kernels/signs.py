"""The bits of SignRFF codes."""

import numpy as np

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.projection import as_readonly_array


def compute_cosine_signs(projections: np.ndarray, phases: np.ndarray) -> np.ndarray:
    """Return ``cos(projections + phases) >= 0``, for (n, bits) `projections` and (bits,) `phases`."""
    signs = np.empty(projections.shape, np.bool_)
    _compute_signs(as_readonly_array(projections, np.float32), as_readonly_array(phases, np.float32), signs)
    return signs


@kernel
def _compute_signs(projections: np.ndarray, phases: np.ndarray, signs: np.ndarray) -> None:
    """Avoids computing cosines: cos(2π·x) ≥ 0 exactly where x is within 0.25 of an integer."""
    for row in range(projections.shape[0]):
        for bit in range(projections.shape[1]):
            periods = (projections[row, bit] + phases[bit]) * np.float32(0.5 / np.pi)
            signs[row, bit] = abs(periods - np.rint(periods)) <= np.float32(0.25)
