"""How a peer's index is built and searched, and the best recipes for each data set."""

from dataclasses import dataclass

GRAPHS = ("hnsw", "symphonyqg")


@dataclass(frozen=True)
class Recipe:
    """How to build a peer's index.

    Faiss has the kinds "flat", "hnsw", "ivf-flat", "ivf-rabitq", and "ivf-pq1", "ivf-pq2" and "ivf-pq4"
    (4-bit fast scan with that many dimensions to a code, then exact re-scoring). The others are "scann",
    "scann-soar", "rabitq" and "symphonyqg" (both from rabitqlib), and "lorann" and "lorann-l2".

    `lifted` augments the items onto the unit sphere, where inner product and distance agree. `axes` is the
    dimension to which LoRANN reduces the vectors, or 0 for none.
    """

    kind: str
    lists: int = 0
    lifted: bool = False
    axes: int = 0

    @classmethod
    def parse(cls, name: str) -> "Recipe":
        """The inverse of `str`."""
        parts = name.split("-")
        axes = int(parts.pop().removesuffix("axes")) if parts[-1].endswith("axes") else 0
        lifted = parts[-1] == "lifted" and bool(parts.pop())
        lists = int(parts.pop()) if parts[-1].isdigit() else 0
        return cls("-".join(parts), lists, lifted, axes)

    def __str__(self) -> str:
        parts = (self.kind, self.lists, self.lifted and "lifted", self.axes and f"{self.axes}axes")
        return "-".join(str(part) for part in parts if part)

    @property
    def refines(self) -> bool:
        """Whether it re-scores a chosen number of candidates."""
        return self.kind not in ("flat", "ivf-flat", "rabitq", *GRAPHS)

    @property
    def rotates(self) -> bool:
        """Whether vectors are randomly rotated first, which evens out the parts of a product code."""
        return self.kind.startswith(("ivf-pq", "ivf-rabitq")) or (
            self.lifted and self.kind.startswith("scann")
        )

    def by_distance(self, metric: str) -> bool:
        """Whether the library ranks by distance, rather than by inner product."""
        return metric == "euclidean" or (self.lifted and self.kind not in ("scann-soar", "lorann"))


@dataclass(frozen=True)
class SearchParameters:
    """How to search it: lists probed (or a graph's search breadth), candidates for each result, query length.

    The length of a lifted query does not change its ranking of items, but does change that of lists.
    """

    effort: int = 1
    k_factor: int = 1
    length: float = 1.0


# For a quick sweep under the dot product: each set's best in search or in the whole join, their
# neighbours, and indexes of the other libraries.
_BEST_RECIPES = {
    "gowalla-als": """
        ivf-flat-404-lifted ivf-flat-810-lifted ivf-flat-202-lifted ivf-flat-101-lifted ivf-pq1-101-lifted
        scann-soar-404-lifted symphonyqg rabitq-101-lifted rabitq-202-lifted rabitq-404-lifted
        lorann-202-lifted lorann-404-lifted""",
    "goodreads-als": """
        ivf-flat-273-lifted ivf-flat-547-lifted ivf-flat-1094-lifted ivf-flat-136-lifted ivf-pq1-136-lifted
        scann-soar-547-lifted rabitq-273-lifted lorann-273-lifted""",
    "goodreads-als10": """
        ivf-flat-273-lifted ivf-flat-547-lifted ivf-flat-1094-lifted ivf-flat-136-lifted ivf-pq1-273-lifted
        scann-soar-547-lifted hnsw""",
    "goodreads-bpr": """
        ivf-pq1-547-lifted ivf-pq1-273-lifted ivf-pq1-136-lifted ivf-pq1-1094-lifted ivf-pq2-273-lifted
        scann-soar-547-lifted scann-soar-1094-lifted scann-soar-273-lifted rabitq-547-lifted
        lorann-547-lifted symphonyqg""",
    "spacy-lg": """
        ivf-pq2-1082-lifted ivf-pq2-541-lifted ivf-pq2-270-lifted ivf-pq2-2164-lifted scann-soar-1082-lifted
        rabitq-541-lifted rabitq-1082-lifted lorann-541-lifted-128axes""",
    "fashion-mnist": """
        rabitq-122-lifted rabitq-61-lifted rabitq-245-lifted lorann-245-lifted-128axes
        lorann-l2-245-lifted-128axes lorann-122-lifted-128axes lorann-245-lifted-64axes ivf-pq2-245-lifted
        ivf-flat-122-lifted scann-soar-245-lifted""",
    "wordnet-minilm": """
        symphonyqg scann-soar-683 scann-soar-1366 lorann-683-192axes lorann-341-192axes rabitq-683 rabitq-341
        rabitq-170 ivf-pq2-683 ivf-pq2-341 ivf-pq4-683 ivf-pq4-341 ivf-pq4-170""",
}


def get_best_recipes(data_set: str) -> list[Recipe]:
    return [Recipe.parse(name) for name in _BEST_RECIPES.get(data_set, "").split()]
