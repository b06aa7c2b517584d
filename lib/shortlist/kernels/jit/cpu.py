"""Detection of the CPU that kernels are compiled for."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

_CPU_INFO_PATH = Path("/proc/cpuinfo")


class Target(NamedTuple):
    triple: str
    cpu_name: str
    features: str  # In LLVM's format, such as "+avx2,-avx512f".


@cache
def detect_target() -> Target:
    """Return this CPU, unless $NUMBA_CPU_NAME or $NUMBA_CPU_FEATURES names another, as they do for Numba."""
    triple = binding.get_process_triple()
    cpu_name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu_name == "generic" else None)
    if features is None:
        flags = [f"+{name}" for name in detect_unreported_features(triple)]
        with suppress(RuntimeError):
            flags.insert(0, binding.get_host_cpu_features().flatten())
        features = ",".join(filter(None, flags))
    return Target(triple, cpu_name or binding.get_host_cpu_name(), features)


def get_cpu_features() -> set[str]:
    """Return LLVM's names of the CPU features that kernels are compiled for."""
    return {flag[1:] for flag in detect_target().features.split(",") if flag.startswith("+")}


def detect_unreported_features(triple: str) -> list[str]:
    """Return LLVM feature names. LLVM omits Arm's `dotprod` on Linux, and reports no features on macOS."""
    if not triple.startswith(("aarch64", "arm64")):
        return []
    if "apple" in triple:  # All Apple silicon supports it.
        return ["dotprod"]
    try:
        lines = _CPU_INFO_PATH.read_text().splitlines()
    except OSError:
        return []
    core_features = [line.split() for line in lines if line.startswith("Features")]
    return ["dotprod"] if core_features and all("asimddp" in names for names in core_features) else []
