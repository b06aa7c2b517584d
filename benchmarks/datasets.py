"""Build the benchmark sets as DATA/NAME/{items,users}.npy, with seen.parquet for the recommenders.

README.md in this directory says where each source comes from. Ids in seen.parquet are row numbers.
"""

import argparse
import gzip
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from scipy import sparse
from threadpoolctl import threadpool_limits

FACTORS = 64
SPARK_DEFAULT_FACTORS = 10  # The default of Spark's ALS.
GOWALLA_USERS = 29_858
SPACY_USERS = 50_000
IDX_HEADER_BYTES = 16
MINILM_MODEL = "Xenova/all-MiniLM-L6-v2"
MPNET_MODEL = "sentence-transformers/all-mpnet-base-v2"
SENTENCE_TOKENS = 16

Encoder = Callable[[np.ndarray], np.ndarray]  # (texts, tokens) ids to (texts, tokens, dimension) vectors.


def build_gowalla(checkout: Path, data: Path) -> None:
    directory = checkout / "data" / "gowalla"
    # The training pairs are the user-by-item corner of LightGCN's adjacency matrix.
    seen = sparse.load_npz(directory / "s_adj_mat.npz").tocsr()[:GOWALLA_USERS, GOWALLA_USERS:]
    lines = (np.array(line.split(), int) for line in (directory / "test.txt").read_text().splitlines())
    held_out = np.array([(line[0], item) for line in lines for item in line[1:]]).T
    _factorise(
        _create_als_model(),
        _build_interaction_matrix(*np.hstack([seen.nonzero(), held_out])),
        data / "gowalla-als",
    )


def build_goodreads(checkout: Path, data: Path) -> None:
    table = pq.read_table(checkout / "datadir.parquet", columns=["user_id", "book_id"])
    pairs = np.stack([column.cast(pa.int32()).to_numpy() for column in table.columns])
    _factorise(_create_als_model(), _build_interaction_matrix(*pairs), data / "goodreads-1m-als")
    seen = _build_interaction_matrix(*_filter_five_core(pairs))
    _factorise(_create_als_model(), seen, data / "goodreads-als")
    _factorise(_create_als_model(SPARK_DEFAULT_FACTORS), seen, data / "goodreads-als10")
    # Several threads would update the factors in a different order each time.
    bpr = BayesianPersonalizedRanking(
        FACTORS, learning_rate=0.05, regularization=0.01, iterations=40, num_threads=1, random_state=0
    )
    _factorise(bpr, seen, data / "goodreads-bpr")


def build_spacy(model: Path, data: Path) -> None:
    words = np.load(next(model.glob("**/vocab/vectors")))
    asks = np.zeros(len(words), bool)
    asks[np.random.default_rng(0).permutation(len(words))[:SPACY_USERS]] = True
    _write_arrays(data / "spacy-lg", items=words[~asks], users=words[asks])


def build_fashion(directory: Path, data: Path) -> None:
    images = {}
    for role, part in (("items", "train"), ("users", "t10k")):
        with gzip.open(directory / f"{part}-images-idx3-ubyte.gz") as file:
            images[role] = np.frombuffer(file.read()[IDX_HEADER_BYTES:], np.uint8).reshape(-1, 28 * 28)
    _write_arrays(data / "fashion-mnist", **images)


def build_wordnet(
    name: str, model: str, load_encoder: Callable[[], Encoder], directory: Path, data: Path
) -> None:
    """Items are definitions and users are example sentences, so the two differ in distribution."""
    lines = [line for part in sorted(directory.glob("data.*")) for line in part.read_text().splitlines()]
    glosses = [line.partition(" | ")[2] for line in lines if " | " in line]
    definitions = sorted({gloss.partition('"')[0].strip("; ") for gloss in glosses})
    examples = sorted({example for gloss in glosses for example in re.findall('"([^"]+)"', gloss)})
    embed = partial(_embed_texts, model, load_encoder())
    _write_arrays(data / name, items=embed(definitions), users=embed(examples[::2]))


def _load_minilm() -> Encoder:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    onnxruntime.disable_telemetry_events()
    model = onnxruntime.InferenceSession(hf_hub_download(MINILM_MODEL, "onnx/model_quantized.onnx"))
    return lambda ids: model.run(
        None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    )[0]


def _load_mpnet() -> Encoder:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MPNET_MODEL).requires_grad_(False)
    return lambda ids: model(torch.from_numpy(ids))[0].numpy()


def _embed_texts(model: str, encode: Encoder, texts: list[str]) -> np.ndarray:
    """Return unit sentence embeddings. Only the WordNet sets need the libraries that are imported locally."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(SENTENCE_TOKENS)
    tokens = [tokenizer.encode(text).ids for text in texts]
    lengths = np.array([*map(len, tokens)])
    order = []
    parts = []
    for length in np.unique(lengths):  # Texts of one length need no padding.
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, len(alike) // 64 + 1):
            order.append(rows)
            parts.append(encode(np.array([tokens[row] for row in rows])).mean(axis=1))
    vectors = np.concatenate(parts)[np.argsort(np.concatenate(order))]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _filter_five_core(pairs: np.ndarray) -> np.ndarray:
    """Drop users and items with under five pairs, until none is left to drop."""
    while True:
        rarest = np.minimum(*(np.bincount(ids)[ids] for ids in pairs))
        if rarest.min() >= 5:
            return pairs
        pairs = pairs[:, rarest >= 5]


def _build_interaction_matrix(users: np.ndarray, items: np.ndarray) -> sparse.csr_matrix:
    """One for each distinct pair, with ids renumbered from zero."""
    positions = tuple(np.searchsorted(np.unique(ids), ids) for ids in (users, items))
    return sparse.csr_matrix((np.ones(len(users), bool), positions)).astype(np.float32)


def _create_als_model(factors: int = FACTORS) -> AlternatingLeastSquares:
    return AlternatingLeastSquares(factors, regularization=0.05, alpha=20, iterations=10, random_state=0)


def _factorise(
    model: AlternatingLeastSquares | BayesianPersonalizedRanking, seen: sparse.csr_matrix, directory: Path
) -> None:
    model.fit(seen)
    _write_arrays(directory, items=model.item_factors, users=model.user_factors)
    pq.write_table(pa.table(list(seen.nonzero()), ["user_id", "item_id"]), directory / "seen.parquet")


def _write_arrays(directory: Path, **arrays: np.ndarray) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for role, vectors in arrays.items():
        np.save(directory / f"{role}.npy", vectors.astype(np.float32))
        print(directory.name, role, vectors.shape)


def main() -> None:
    sources = {
        "gowalla": build_gowalla,
        "goodreads": build_goodreads,
        "spacy": build_spacy,
        "fashion": build_fashion,
        "wordnet-minilm": partial(build_wordnet, "wordnet-minilm", MINILM_MODEL, _load_minilm),
        "wordnet-mpnet": partial(build_wordnet, "wordnet-mpnet", MPNET_MODEL, _load_mpnet),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="receives the sets")
    parser.add_argument("source", choices=sources)
    parser.add_argument("directory", type=Path, help="where the source was downloaded")
    options = parser.parse_args()
    with threadpool_limits(1, "blas"):  # implicit runs its own threads.
        sources[options.source](options.directory, options.data)


if __name__ == "__main__":
    main()
