"""Every user's top-k items from tables of embeddings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shortlist.api.evaluation import evaluate
    from shortlist.api.index import Index, recommend
    from shortlist.api.similarity import similarity_join
    from shortlist.array_index import ArrayIndex
    from shortlist.errors import InputError

__all__ = ["ArrayIndex", "Index", "InputError", "evaluate", "recommend", "similarity_join"]

# Imported on first use, so that the command starts fast and executors load only what they run.
_MODULES = {
    "ArrayIndex": "array_index",
    "Index": "api.index",
    "InputError": "errors",
    "evaluate": "api.evaluation",
    "recommend": "api.index",
    "similarity_join": "api.similarity",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
