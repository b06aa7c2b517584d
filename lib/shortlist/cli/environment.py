"""Preparing executors: an archive for `spark-submit --archives`, or compiled kernels for an image."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from shortlist.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import Distribution

EXECUTOR_LIBRARIES = ("duckdb", "numba", "numpy", "platformdirs", "pyarrow")
_PROVIDED_BY_SPARK = ("pyspark", "py4j")


def pack_environment(archive: Path, *, with_driver: Annotated[bool, Parameter(negative=())] = False) -> None:
    """Pack this installation for a cluster's executors.

    The archive has the driver's library versions, and kernels compiled for this CPU type.
    The interpreter is a symbolic link: every node needs this Python at the same path.

    Parameters
    ----------
    archive
        The .tar.gz file to write.
    with_driver
        Add the driver's libraries too, for --deploy-mode cluster.
    """
    # Imported here, because every command imports this module.
    import sysconfig
    import tarfile
    import tempfile
    import venv

    from shortlist.ivf.precompile import precompile_kernels
    from shortlist.kernels.jit.cache import PRECOMPILED_DIRECTORY

    if not archive.name.endswith((".tar.gz", ".tgz")):
        raise InputError(
            f"Spark detects an archive's format by its extension, so {archive} must end in .tar.gz."
        )
    sources = {Path(__file__).parents[1]}
    for library in _resolve_distributions(["shortlist"] if with_driver else EXECUTOR_LIBRARIES):
        top_levels = {file.parts[0] for file in library.files or []} - {"..", "__pycache__"}
        sources |= {Path(str(library.locate_file(name))) for name in top_levels if not name.endswith(".pth")}

    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": "."}))
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as staging_directory:
        empty_environment = Path(staging_directory, "environment")
        staged_archive = Path(staging_directory, archive.name)
        venv.create(empty_environment, symlinks=True)
        with tarfile.open(staged_archive, "w:gz", compresslevel=1) as tar:
            tar.add(empty_environment, ".")
            tar.dereference = True  # Package managers may install links to their caches.
            for source in sorted(sources):
                tar.add(source, site_packages / source.name)
            kernel_directory = precompile_kernels(Path(staging_directory, "kernels"))
            tar.add(kernel_directory, site_packages / "shortlist" / PRECOMPILED_DIRECTORY.name)
        staged_archive.replace(archive)
    print(f"Wrote {archive} ({archive.stat().st_size / 1e6:,.0f} MB). Submit jobs with:")
    print(f"  --archives {archive}#environment --conf spark.pyspark.python=./environment/bin/python")


def compile_kernels(directory: Path | None = None) -> None:
    """Compile the kernels for this CPU type, so that a new container starts without compiling.

    Run it when building an image. Run on several CPU types, it keeps the kernels of each.

    Parameters
    ----------
    directory
        The output directory, to use as NUMBA_CACHE_DIR. The default is inside this installation.
    """
    from shortlist.ivf.precompile import precompile_kernels
    from shortlist.kernels.jit.cache import PRECOMPILED_DIRECTORY

    print(f"Compiled the kernels into {precompile_kernels(directory or Path(str(PRECOMPILED_DIRECTORY)))}.")


def _resolve_distributions(names: Iterable[str]) -> list["Distribution"]:
    """Return the named distributions and their transitive requirements, except those that Spark provides."""
    from importlib import metadata

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    distributions: dict[str, Distribution] = {}
    pending = list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in distributions and name not in _PROVIDED_BY_SPARK:
            distributions[name] = metadata.distribution(name)
            for requirement in map(Requirement, distributions[name].requires or []):
                if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                    pending.append(requirement.name)
    return list(distributions.values())
