"""One behaviour suite for every hash family, then what is particular to each."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from shortlist.errors import InputError
from shortlist.hashing import FAMILIES, KLSH, SQRFF, FourierFeatures, SignRFF, SignRP, choose_gamma
from shortlist.hashing.hamming import HammingTrial
from shortlist.theory import best_gamma, collision_probability


def normalise_rows(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def draw_unit_vectors(count, dimension, seed=0):
    return normalise_rows(np.random.default_rng(seed).normal(size=(count, dimension)))


def draw_at_cosine(vectors, rho):
    """For each unit vector, another whose cosine with it is rho."""
    noise = draw_unit_vectors(*vectors.shape, seed=99)
    orthogonal = normalise_rows(noise - vectors * (noise * vectors).sum(axis=1, keepdims=True))
    return normalise_rows(rho * vectors + np.sqrt(1 - rho**2) * orthogonal)


def fit_family(family, sample, bits=64, gamma=1.5, seed=1):
    return family.fit(sample, bits, gamma, np.random.default_rng(seed))


def measure_collision_rate(hashes, left, right):
    return 1 - np.unpackbits(hashes.encode(left) ^ hashes.encode(right)).mean()


@pytest.mark.parametrize("family", FAMILIES.values())
class TestEveryFamily:
    @pytest.mark.parametrize(("count", "dimension", "bits"), [(1, 1, 8), (2, 3, 24), (300, 65, 256)])
    def test_codes_are_packed_bytes(self, family, count, dimension, bits):
        vectors = draw_unit_vectors(count, dimension)
        hashes = fit_family(family, vectors, bits)
        assert hashes.encode(vectors).dtype == np.uint8
        assert hashes.encode(vectors).shape == (count, bits // 8)
        assert hashes.encode(vectors[:0]).shape == (0, bits // 8)

    def test_the_seed_determines_the_codes(self, family):
        vectors = draw_unit_vectors(50, 9)
        first, repeated, other = (
            fit_family(family, vectors, seed=seed).encode(vectors) for seed in (1, 1, 2)
        )
        np.testing.assert_array_equal(first, repeated)
        assert (first != other).mean() > 0.9

    @pytest.mark.parametrize("batch", [1, 7, 333])
    def test_codes_do_not_depend_on_the_batch(self, family, batch):
        vectors = draw_unit_vectors(700, 33)
        hashes = fit_family(family, vectors, 256)
        parts = [hashes.encode(vectors[start : start + batch]) for start in range(0, len(vectors), batch)]
        np.testing.assert_array_equal(np.vstack(parts), hashes.encode(vectors))

    def test_codes_do_not_depend_on_the_array_layout(self, family):
        vectors = draw_unit_vectors(50, 9)
        hashes = fit_family(family, vectors)
        np.testing.assert_array_equal(
            hashes.encode(np.asfortranarray(vectors, float)), hashes.encode(vectors)
        )

    def test_family_round_trips_through_npz(self, family, tmp_path):
        vectors = draw_unit_vectors(50, 9)
        hashes = fit_family(family, vectors)
        np.savez(tmp_path / "family.npz", **vars(hashes))
        with np.load(tmp_path / "family.npz", allow_pickle=False) as saved:
            np.testing.assert_array_equal(family(**saved).encode(vectors), hashes.encode(vectors))

    def test_bits_collide_more_often_as_similarity_rises(self, family):
        vectors = draw_unit_vectors(400, 12)
        hashes = fit_family(family, vectors, 512)
        rates = [
            measure_collision_rate(hashes, vectors, draw_at_cosine(vectors, rho))
            for rho in (0, 0.3, 0.6, 0.8, 0.95, 1)
        ]
        assert (np.diff(rates) > 0.01).all()
        assert rates[-1] > 0.9999

    def test_longer_codes_find_more_neighbours(self, family):
        trial = HammingTrial.prepare(draw_unit_vectors(1_000, 8), draw_unit_vectors(40, 8, seed=5), k=10)
        short, medium, long = trial.compute_recall(fit_family(family, trial.items, 1024), [32, 128, 1024])
        assert 0.1 < short < medium < long
        assert long > 0.7

    def test_identical_vectors_give_finite_parameters(self, family):
        hashes = fit_family(family, np.tile(draw_unit_vectors(1, 5), (300, 1)))
        assert all(np.isfinite(array).all() for array in vars(hashes).values())

    @pytest.mark.parametrize(("bits", "gamma"), [(0, 1), (12, 1), (64, 0), (64, np.nan)])
    def test_invalid_parameters_are_rejected(self, family, bits, gamma):
        with pytest.raises(InputError):
            fit_family(family, draw_unit_vectors(5, 3), bits, gamma)


@pytest.mark.parametrize("name", ["signrp", "signrff", "sqrff"])
@pytest.mark.parametrize("gamma", [0.5, 2])
def test_collision_rate_matches_the_formula(name, gamma):
    bits = 200_000
    vector = draw_unit_vectors(1, 4)
    hashes = fit_family(FAMILIES[name], vector, bits, gamma)
    for rho in (-0.5, 0, 0.5, 0.9, 0.99):
        expected = collision_probability(name, rho, gamma)
        error = np.sqrt(expected * (1 - expected) / bits)
        assert measure_collision_rate(hashes, vector, draw_at_cosine(vector, rho)) == pytest.approx(
            expected, abs=4 * error
        )


@pytest.mark.parametrize(
    ("family", "margin"),
    [
        (SignRP, lambda h, x: x @ h.weights),
        (SignRFF, lambda h, x: np.cos(x @ h.weights + h.phases)),
        (SQRFF, lambda h, x: np.cos(x @ h.weights + h.phases) + h.dither),
        (KLSH, lambda h, x: np.exp(-(3**2) / 2 * cdist(x, h.landmarks.T, "sqeuclidean")) @ h.weights),
    ],
)
def test_bits_match_the_paper(family, margin):
    vectors = draw_unit_vectors(500, 17)
    hashes = fit_family(family, vectors, 72, gamma=3)
    margins = margin(hashes, vectors.astype(np.float64))
    is_unambiguous = np.abs(margins) > 1e-5
    assert is_unambiguous.mean() > 0.99
    np.testing.assert_array_equal(
        np.unpackbits(hashes.encode(vectors), axis=1)[is_unambiguous], margins[is_unambiguous] >= 0
    )


@pytest.mark.parametrize("gamma", [0.5, 1, 3])
def test_features_estimate_the_gaussian_kernel(gamma):
    count = 50_000
    points = np.random.default_rng(0).normal(0, 0.3, (12, 5))
    features = FourierFeatures.draw(5, count, gamma, np.random.default_rng(1)).transform(points)
    kernel = np.exp(-(gamma**2) / 2 * cdist(points, points, "sqeuclidean"))
    error = np.sqrt((1 + kernel**4 / 2 - kernel**2) / count)
    assert (np.abs(features @ features.T - kernel) < 4 * error).all()


def test_hamming_recall_is_the_mean_over_ways_to_break_ties():
    trial = HammingTrial.prepare(draw_unit_vectors(200, 3), draw_unit_vectors(10, 3, seed=5), k=5)
    hashes = fit_family(SignRP, trial.items)
    items, queries = (np.unpackbits(hashes.encode(v), axis=1)[:, :32] for v in (trial.items, trial.queries))
    jitter = np.random.default_rng(0).random((500, 10, 200)) / 64
    found = (cdist(queries, items, "hamming") + jitter).argsort(axis=2)[..., :5]
    truth = cdist(trial.queries, trial.items, "cosine").argsort(axis=1)[:, :5]
    expected = (found[..., None] == truth[:, None]).any(axis=3).mean()
    assert trial.compute_recall(hashes, [32])[0] == pytest.approx(expected, abs=0.01)


def test_hamming_recall_counts_tied_items_as_hits():
    trial = HammingTrial.prepare(
        np.repeat(draw_unit_vectors(3, 16), 50, axis=0), draw_unit_vectors(3, 16), k=10
    )
    assert trial.rho == pytest.approx(1)
    assert trial.compute_recall(fit_family(SignRP, trial.items), [64]) == pytest.approx([1])


@pytest.mark.parametrize("rho", [0.5, 0.9])
def test_gamma_follows_the_cosine_of_true_neighbours(rho):
    users = draw_unit_vectors(20, 256)
    items = draw_at_cosine(np.repeat(users, 11, axis=0), rho)
    assert choose_gamma(items, users) == pytest.approx(best_gamma(rho), abs=0.02)
    assert choose_gamma(items) == pytest.approx(best_gamma(rho**2), abs=0.05)


@pytest.mark.parametrize(
    ("items", "users"),
    [([[1.0]], None), ([[1.0]] * 30, None), ([[1.0]], [[-1.0]]), ([[1.0]], np.empty((0, 1)))],
)
def test_gamma_is_moderate_for_degenerate_samples(items, users):
    assert 0.5 < choose_gamma(np.array(items), None if users is None else np.array(users)) < 5
