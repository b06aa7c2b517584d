"""Locality-sensitive hash families: binary codes whose Hamming distance falls as the cosine rises.

`family` is the interface. `fourier` (SignRFF, SQ-RFF) and `hyperplanes` (SignRP, KLSH) implement it. `gamma`
chooses the kernel width from data, and `hamming` measures the recall of Hamming ranking. `shortlist.theory`
has the collision probabilities, and docs/hashing.md the usage.
"""

from shortlist.hashing.family import Family
from shortlist.hashing.fourier import SQRFF, FourierFeatures, SignRFF
from shortlist.hashing.gamma import choose_gamma
from shortlist.hashing.hyperplanes import KLSH, SignRP

FAMILIES: dict[str, type[Family]] = {"signrff": SignRFF, "signrp": SignRP, "sqrff": SQRFF, "klsh": KLSH}

__all__ = [
    "FAMILIES",
    "KLSH",
    "SQRFF",
    "Family",
    "FourierFeatures",
    "SignRFF",
    "SignRP",
    "choose_gamma",
]
