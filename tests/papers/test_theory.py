import csv
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, optimize, stats

from shortlist.errors import InputError
from shortlist.hashing import FAMILIES
from shortlist.theory import best_gamma, collision_probability, ranking_efficiency, ranking_probability


@pytest.mark.parametrize(
    ("formula", "table"),
    [(collision_probability, "collision_reference"), (ranking_efficiency, "ranking_efficiency_reference")],
)
def test_formulas_match_the_reference_values(formula, table):
    rows = list(csv.DictReader((Path(__file__).parent / "data" / f"{table}.csv").read_text().splitlines()))
    assert len(rows) >= 96
    for row in rows:
        family = row.pop("family")
        expected = float(row.pop(formula.__name__))
        arguments = {name: float(value) for name, value in row.items()}
        assert formula(family, **arguments) == pytest.approx(expected, abs=1e-9), (family, row)


@pytest.mark.parametrize("a", [1e-8, 1e-3, 0.0499, 0.0501, 0.2, 3])
@pytest.mark.parametrize(
    ("family", "disagreement"),
    [
        ("signrff", lambda gap: np.arccos(np.cos(gap)) / np.pi),
        ("sqrff", lambda gap: 2 / np.pi * abs(np.sin(gap / 2))),
    ],
)
def test_series_and_closed_forms_match_integration_over_the_phase_gap(family, disagreement, a):
    deviation = np.sqrt(2 * a)
    kinks = [kink for kink in np.pi * np.arange(1, 9) / deviation if kink < 9]
    differ, _ = integrate.quad(
        lambda z: 2 * stats.norm.pdf(z) * disagreement(z * deviation), 0, 9, points=kinks
    )
    assert collision_probability(family, 0.5, deviation) == pytest.approx(1 - differ, abs=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_identical_vectors_always_collide_and_cannot_be_ranked(family):
    assert collision_probability(family, 1, 2) == 1
    assert ranking_probability(family, 1, 1, bits=64, rho_xy=1) == 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_broadcast(family):
    table = ranking_efficiency(family, np.array([[0.2], [0.8]]), 0.9, [0.5, 1, 2])
    assert table.shape == (2, 3)
    assert table[1, 2] == pytest.approx(ranking_efficiency(family, 0.8, 0.9, 2))


@pytest.mark.parametrize("family", ["signrff", "sqrff", "klsh"])
@pytest.mark.parametrize("rho", [0.1, 0.7, 0.95])
def test_best_gamma_is_the_optimum(family, rho):
    optimum = optimize.minimize_scalar(lambda g: -ranking_efficiency(family, rho, 0.9, g), bounds=(0.1, 5))
    assert best_gamma(rho, family) == pytest.approx(optimum.x, abs=0.01)


@pytest.mark.parametrize(("c", "crossing"), [(0.9, 0.719), (0.95, 0.701)])
def test_signrff_is_more_efficient_than_signrp_above_a_cosine_near_0_7(c, crossing):
    def compute_advantage(rho):
        return ranking_efficiency("signrff", rho, c, best_gamma(rho, c=c)) - ranking_efficiency(
            "signrp", rho, c
        )

    assert compute_advantage(crossing - 0.001) < 0 < compute_advantage(crossing + 0.001)


@pytest.mark.parametrize("family", ["signrp", "signrff", "sqrff"])
@pytest.mark.parametrize("rho_xy", [0.56, 0.95])
def test_ranking_probability_matches_simulation_given_the_covariance(family, rho_xy):
    trials = 4_000
    bits = 128
    gamma = 1.5
    query_x_y = np.linalg.cholesky([[1, 0.8, 0.7], [0.8, 1, rho_xy], [0.7, rho_xy, 1]])
    hashes = FAMILIES[family].fit(query_x_y, trials * bits, gamma, np.random.default_rng(0))
    query, x, y = hashes.encode(query_x_y).reshape(3, trials, -1)
    advantage = np.bitwise_count(query ^ y).sum(axis=1, dtype=int) - np.bitwise_count(query ^ x).sum(
        axis=1, dtype=int
    )
    simulated = (np.sign(advantage).mean() + 1) / 2

    with_covariance = ranking_probability(family, 0.8, 0.7, bits=bits, gamma=gamma, rho_xy=rho_xy)
    without = ranking_probability(family, 0.8, 0.7, bits=bits, gamma=gamma)

    assert with_covariance == pytest.approx(simulated, abs=0.02)
    # Dropping the covariance is pessimistic: slightly for unrelated items, strongly for near duplicates.
    assert simulated - without == (
        pytest.approx(0.01, abs=0.03) if rho_xy < 0.9 else pytest.approx(0.12, abs=0.05)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: collision_probability("minhash", 0.5),
        lambda: collision_probability("signrp", 1.5),
        lambda: collision_probability("signrff", np.nan),
        lambda: collision_probability("signrff", 0.5, gamma=0),
        lambda: ranking_probability("signrp", 0.9, 0.8, bits=0),
        lambda: best_gamma(0),
    ],
)
def test_arguments_out_of_range_are_rejected(call):
    with pytest.raises(InputError):
        call()
