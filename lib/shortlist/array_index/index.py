"""An index of an array of items."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from shortlist.array_index.arguments import (
    Exclusions,
    as_exclusions,
    as_vectors,
    check_choice,
    check_count,
    check_values,
)
from shortlist.array_index.file import IndexFile, read_index_file, write_index_file
from shortlist.errors import InputError
from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.partitioning.build import fit_and_assign
from shortlist.ivf.partitioning.partitioner import BUCKETS, Partitioner
from shortlist.ivf.search.request import Plan, QueryBatch, SearchResult
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import SAMPLE_USERS, TuningResult, plan_search
from shortlist.kernels.parallel import map_in_threads
from shortlist.limits import MAX_K, METRICS

_DEFAULT_K = 10
_DEFAULT_RECALL = 0.99
_TASK_USERS = 8_192  # The target size of a task: one block of `Searcher`.
_MIN_TASK_USERS = 256  # Amortises starting a thread.


@dataclass(frozen=True)
class _IndexPlan(Plan):
    """A plan that was tuned to the buckets of one index, and means nothing to another."""

    fingerprint: str = ""


class ArrayIndex:
    """Top-k search of an (items, dimension) array, with the same buckets, plans and scan as the commands.

    Make one with `build` or `load`. It never changes, so any number of threads may search it at once.

    Examples
    --------
    >>> index = ArrayIndex.build([[1, 0], [0, 1], [2, 2]])
    >>> rows, scores = index.search([[1, 0.5]], k=2)
    >>> rows.tolist(), scores.tolist()
    ([[2, 0]], [[3.0, 1.0]])
    """

    def __init__(self, model: Partitioner, packed_index: PackedIndex) -> None:
        self.model = model
        self.packed_index = packed_index
        self._searcher = Searcher(packed_index)

    def __repr__(self) -> str:
        items, dimension = self.packed_index.vectors.shape
        return f"<ArrayIndex of {items:,} items, dimension {dimension}, {self.model.space.metric} metric>"

    @classmethod
    def build(
        cls,
        items: ArrayLike,
        *,
        metric: str = "dot",
        users: ArrayLike | None = None,
        total_users: int | None = None,
        buckets: str = "auto",
        seed: int = 0,
        threads: int = 1,
    ) -> "ArrayIndex":
        """Index a copy of `items`.

        Parameters
        ----------
        items
            One vector in each row. Results name items by their rows.
        metric
            "dot", "cosine" or "euclidean".
        users
            Vectors like those that will be searched for. Optional, and makes their searches faster.
        total_users
            How many users the index will ever serve. If given, the build costs only what they amortize.
        buckets
            How items are grouped: "auto", "cells", "pca-tree", "signrff", "signrp", "sqrff" or "klsh".
        seed
            The same seed and input give the same index.
        threads
            How many to build on. The index does not depend on it.

        Examples
        --------
        >>> ArrayIndex.build(np.eye(3), metric="cosine", threads=2)
        <ArrayIndex of 3 items, dimension 3, cosine metric>
        """
        check_choice("metric", metric, METRICS)
        check_choice("buckets", buckets, BUCKETS)
        check_count("threads", threads)
        check_count("seed", seed, minimum=0)
        if total_users is not None:
            check_count("total_users", total_users, minimum=0)
        items = as_vectors("items", items).copy()
        check_values("items", items, threads)
        if not len(items):
            raise InputError("There are no items to index.")
        if users is not None:
            users = as_vectors("users", users, items.shape[1])
            check_values("users", users, threads)
            users = users[_sample_indices(len(users), seed)]
        model, labels = fit_and_assign(
            items,
            np.random.default_rng(seed).permutation(len(items)),  # In place of hashes of ids.
            users=users,
            total_users=total_users,
            threads=threads,
            metric=metric,
            buckets=buckets,
            seed=seed,
        )
        return cls(model, PackedIndex.pack(model.space, items, labels, threads=threads))

    def search(
        self,
        users: ArrayLike,
        plan: Plan | None = None,
        *,
        k: int | None = None,
        recall: float | None = None,
        exclude: Exclusions | None = None,
        threads: int = 1,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each user's best items.

        Parameters
        ----------
        users
            One vector in each row.
        plan
            From this index's `plan`, in place of `k` and `recall`. Without one, each call plans anew on a
            sample of its users.
        k
            How many items each user gets. The default is 10.
        recall
            The share of the true best items to find. The default is 0.99, and 1 is exact search.
        exclude
            The rows that each user must not get: a sparse users × items matrix, a boolean array of that
            shape, or a list of row indices for each user.
        threads
            How many to search on. The results do not depend on it.

        Returns
        -------
        rows, scores
            Both of shape (users, k), best first. Short lists are padded with -1 and NaN. Under the Euclidean
            metric the scores are distances.

        Examples
        --------
        >>> index = ArrayIndex.build([[1, 0], [0, 1], [2, 2]])
        >>> index.search([[1, 0], [0, 1]], k=2, recall=0.95, exclude=[[2], [0, 1]], threads=2)[0]
        array([[ 0,  1],
               [ 2, -1]])
        """
        check_count("threads", threads)
        batch = self._make_query_batch(users, exclude, threads)
        if plan is None:
            k = _DEFAULT_K if k is None else k
            recall = _DEFAULT_RECALL if recall is None else recall
            plan = self._plan_search(batch, k, recall, total_users=len(batch), threads=threads).plan
        elif k is not None or recall is not None:
            raise InputError("A plan already fixes k and recall. Give either the plan or those.")
        self._check_plan(plan)

        rows = np.empty((len(batch), plan.k), np.int64)
        scores = np.empty((len(batch), plan.k))

        def search_block(block: slice) -> None:
            self._searcher.search(
                batch.take(block), plan, SearchResult.from_buffers(rows[block], scores[block])
            )

        map_in_threads(search_block, _split_tasks(len(batch), threads), threads)
        return rows, scores

    def plan(
        self,
        users: ArrayLike,
        *,
        k: int = _DEFAULT_K,
        recall: float = _DEFAULT_RECALL,
        search: str = "auto",
        routing: str = "summaries",
        exclude: Exclusions | None = None,
    ) -> Plan:
        """The cheapest search that meets `recall` for users like these, to use in many calls of `search`.

        Parameters
        ----------
        users
            A sample of the users. Up to 4,000 are tried; fewer make for a wider margin.
        k, recall, exclude
            As in `search`.
        search
            "exact", "buckets", or "auto" for the cheapest of those and of pools learned from `users`.
        routing
            How a user's buckets are chosen: by their centroids ("summaries"), or by the PCA-tree's
            neighbourhood "boosting".

        Examples
        --------
        >>> items, users = np.random.default_rng(0).normal(size=(2, 5000, 8))
        >>> index = ArrayIndex.build(items)
        >>> plan = index.plan(users[:1000], k=5, recall=0.9)
        >>> index.search(users, plan)[0].shape
        (5000, 5)
        """
        return self.explain(users, k=k, recall=recall, search=search, routing=routing, exclude=exclude).plan

    def explain(
        self,
        users: ArrayLike,
        *,
        k: int = _DEFAULT_K,
        recall: float = _DEFAULT_RECALL,
        search: str = "auto",
        routing: str = "summaries",
        exclude: Exclusions | None = None,
    ) -> TuningResult:
        """The `plan`, with its `reason`, its measured `recall`, and the `curve` of recall against cost.

        Parameters
        ----------
        users, k, recall, search, routing, exclude
            As in `plan`.

        Examples
        --------
        >>> ArrayIndex.build(np.eye(3)).explain(np.eye(3), recall=1).reason
        'Exact search was asked for.'
        """
        check_choice("search", search, ("auto", "buckets", "exact"))
        check_choice("routing", routing, ("summaries", "boosting"))
        return self._plan_search(
            self._make_query_batch(users, exclude), k, recall, search=search, routing=routing
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the index, with its items, to one file. An earlier file is replaced only by a whole new one.

        Parameters
        ----------
        path
            Used as given: no suffix is added.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ArrayIndex.build(np.eye(3)).save(f"{directory}/items.index")
        ...     ArrayIndex.load(f"{directory}/items.index")
        <ArrayIndex of 3 items, dimension 3, dot metric>
        """
        items = self.packed_index.vectors
        labels = self._searcher.get_bucket_labels(np.arange(len(items)))
        write_index_file(Path(path), IndexFile(self.model, items, labels, self._fingerprint))

    @classmethod
    def load(cls, path: str | PathLike[str], *, threads: int = 1) -> "ArrayIndex":
        """Read an index that `save` wrote. It gives the same results as the original, and takes its plans.

        Parameters
        ----------
        path
            The file. Nothing in it is executed, and a damaged one raises `InputError`.
        threads
            How many to lay the items out on.
        """
        check_count("threads", threads)
        model, items, labels, fingerprint = read_index_file(Path(path))
        index = cls(model, PackedIndex.pack(model.space, items, labels, threads=threads))
        index._fingerprint = fingerprint  # Another CPU may round the centroids differently.
        return index

    @cached_property
    def _fingerprint(self) -> str:
        arrays = self.packed_index.arrays
        parts = (arrays.buckets["label"], arrays.buckets["size"], arrays.centroids, arrays.rows)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]

    def _make_query_batch(self, users: ArrayLike, exclude: Exclusions | None, threads: int = 1) -> QueryBatch:
        vectors = as_vectors("users", users, self.model.space.dimension)
        check_values("users", vectors, threads)
        return QueryBatch(vectors, as_exclusions(exclude, len(vectors), len(self.packed_index.vectors)))

    def _plan_search(
        self,
        users: QueryBatch,
        k: int,
        recall: float,
        *,
        search: str = "auto",
        routing: str = "summaries",
        total_users: int | None = None,
        threads: int = 1,
    ) -> TuningResult:
        check_count("k", k, maximum=MAX_K)
        if not isinstance(recall, Real) or not 0 < recall <= 1:
            raise InputError(f"recall must be above 0 and at most 1, such as 0.95, not {recall!r}.")
        planned = plan_search(
            self._searcher,
            users.take(_sample_indices(len(users), 0)),
            k=int(k),
            recall=recall,
            search=search,
            total_users=total_users,
            probe_override=self.model.make_boosting_override() if routing == "boosting" else None,
            threads=threads,
        )
        if planned.plan.search == "exact":
            return planned
        return replace(planned, plan=_IndexPlan(**vars(planned.plan), fingerprint=self._fingerprint))

    def _check_plan(self, plan: Plan) -> None:
        if not isinstance(plan, Plan):
            raise InputError(
                f"The plan must come from ArrayIndex.plan, not be {plan!r}. To give k, write k=10."
            )
        if isinstance(plan, _IndexPlan) and plan.search != "exact" and plan.fingerprint != self._fingerprint:
            raise InputError(
                "This plan was made for another index, and would miss its recall here. "
                "Call plan on this index, or give search k and recall instead."
            )


def _sample_indices(user_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(user_count, min(user_count, SAMPLE_USERS), replace=False)


def _split_tasks(user_count: int, threads: int) -> list[slice]:
    """Return equal slices, with the same number for each thread."""
    tasks_per_thread = max(round(user_count / threads / _TASK_USERS), 1)
    count = max(min(threads * tasks_per_thread, user_count // _MIN_TASK_USERS), 1)
    return [slice(user_count * task // count, user_count * (task + 1) // count) for task in range(count)]
