"""The `shortlist` program. It owns its process, so it can start and end faster than `cli.main` alone may."""

import atexit
import gc
import os
import sys
import warnings


class _PandasOnlyForSpark:
    """PyArrow imports pandas if it can, which would cost a small run a fifth of its time."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas" and "pyspark" not in sys.modules:
            raise ModuleNotFoundError("Only the Spark engine uses pandas.", name=name)


def _exit_without_teardown(status: list[int]) -> None:
    """Skip the destruction of modules and thread pools, if the command has returned its `status`."""
    if status:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status[0])


def run_program() -> int:
    status: list[int] = []
    atexit.register(_exit_without_teardown, status)  # Registered first, so it runs after all other handlers.
    # Imports make many objects and free almost none, so looking for cycles among them wastes time.
    gc.set_threshold(200_000, 20, 20)
    # The large products are Shortlist's own. BLAS's threads would spin after the small ones, on busy cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _PandasOnlyForSpark())
    # Shortlist and Spark exchange only Arrow, so the version of pandas makes no difference.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    from shortlist.cli import main

    status.append(main())
    return status[0]


if __name__ == "__main__":
    sys.exit(run_program())
