import numpy as np
import problems
import pytest

from i2cdml import I2CDML, Bag, paper
from i2cdml.learning import objective as objective_module
from i2cdml.learning.distance import LearnedDistance
from i2cdml.learning.objective import ACTIVE_SET_TOLERANCE, GramCache, Objective, Triplets
from i2cdml.learning.solver import project_psd, run_projected_gradient


def make_objective(tradeoff, diagonal=False, tolerance=ACTIVE_SET_TOLERANCE, **sizes):
    bags, labels = problems.make_bags(**sizes)
    matches, bank = problems.match_training(bags, labels), problems.make_bank(labels)
    euclidean = LearnedDistance().compute(matches)
    grams = GramCache(
        matches,
        euclidean,
        bank.compute_mean_positive(euclidean),
        diagonal,
        tolerance,
        len(bank.classes),
    )
    objective = Objective(grams, Triplets(bank, 0.3), tradeoff)
    return objective, paper.gram_matrices(bags, labels), labels


def test_equations_6_7_and_8_match_the_reference():
    objective, reference_grams, labels = make_objective(0.7, tolerance=100)
    objective.grams.update_active_set(objective.grams.identity, objective.triplets)
    gradient, violated_sets = None, set()
    for scales in np.random.default_rng(1).uniform(0.6, 1.4, (5, 3, 1, 1)):
        iterate = objective.evaluate(metrics := scales * objective.grams.identity)
        assert iterate.value == pytest.approx(
            paper.objective(reference_grams, labels, metrics, 0.7, 0.3)
        )
        violated = paper.slacks(reference_grams, labels, metrics, 0.3) > 0
        gradient = objective.compute_gradient(iterate, previous=gradient)
        expected = paper.gradient(reference_grams, labels, violated, 0.7)
        np.testing.assert_allclose(gradient.matrices, expected, atol=1e-5)
        violated_sets.add(violated.tobytes())
    assert len(violated_sets) > 2


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["paper", "damped"])
@pytest.mark.parametrize(
    ("seed", "metric", "tradeoff"),
    [(0, "full", 0.5), (1, "full", 0.8), (2, "diagonal", 0.5), (3, "shared", 0.7)],
)
def test_optimum_matches_general_solver(seed, metric, tradeoff, solver):
    cp = pytest.importorskip("cvxpy")
    bags, labels = problems.make_bags(seed, d=3)
    reference_grams = paper.gram_matrices(bags, labels)
    variables = {
        "full": [cp.Variable((3, 3), PSD=True) for _ in range(3)],
        "diagonal": [cp.diag(cp.Variable(3, nonneg=True)) for _ in range(3)],
        "shared": [cp.Variable((3, 3), PSD=True)] * 3,
    }[metric]
    total = 0
    for gram, p in zip(reference_grams, labels):
        d = [cp.trace(m @ g) for m, g in zip(variables, gram)]
        slack = sum(cp.pos(0.3 + d[p] - d[n]) for n in {0, 1, 2} - {p})
        total += (1 - tradeoff) * d[p] + tradeoff * slack
    optimum = cp.Problem(cp.Minimize(total)).solve()

    params = {"tradeoff": tradeoff, "margin": 0.3, "max_steps": 6000, "validate": False}
    model = I2CDML(metric=metric, solver=solver, **params).fit(bags, labels)
    actual = [np.diag(m) if m.ndim == 1 else m for m in model.metrics_[0]]
    value = paper.objective(reference_grams, labels, actual, tradeoff, 0.3)
    assert value == pytest.approx(optimum, rel=0.01)
    assert model.history_[0]["objective"][-1] == pytest.approx(value, rel=1e-4)


def test_history_without_steps_has_the_initial_objective():
    bags, labels = problems.make_bags(per_class=3)  # too few to validate
    history = I2CDML(tradeoff=0.7, margin=0.3).fit(bags, labels).history_[0]
    grams = paper.gram_matrices(bags, labels)
    expected = paper.objective(grams, labels, np.array([np.eye(4)] * 3), 0.7, 0.3)
    assert history["objective"] == pytest.approx([expected])


def test_solver_terminates_on_convergence():
    bags, labels = problems.make_bags(d=2, per_class=3)
    model = I2CDML(metric="diagonal", tradeoff=0.5, max_steps=10**9, validate=False)
    assert model.fit(bags, labels).history_[0]["number"][-1] < 5000


def test_projection_is_the_nearest_psd_matrix():
    cp = pytest.importorskip("cvxpy")
    matrix = np.random.default_rng(0).normal(size=(4, 4))
    matrix += matrix.T
    variable = cp.Variable((4, 4), PSD=True)
    cp.Problem(cp.Minimize(cp.sum_squares(variable - matrix))).solve()
    np.testing.assert_allclose(project_psd(matrix[None])[0], variable.value, atol=1e-3)


def test_full_cache_keeps_pairs_nearest_the_margin(monkeypatch):
    monkeypatch.setattr(objective_module, "MAX_CACHE_BYTES", 0)
    objective, reference_grams, labels = make_objective(1, classes=9, per_class=4, shift=0.8)
    grams = objective.grams
    *_, last = run_projected_gradient(objective, grams.identity, 200, damped=True, shared=False)
    assert grams.active_mask.sum() == len(grams.table) == 4 * 36
    expected = paper.training_distances(reference_grams, last.best.metrics)
    np.testing.assert_allclose(last.best.distances, expected, 1e-4)
    before, after = (
        paper.objective(reference_grams, labels, m, 1, 0.3)
        for m in (grams.identity, last.best.metrics)
    )
    assert after < before / 2


def test_diagonal_metrics_store_only_diagonals():
    assert make_objective(1, diagonal=True, d=50)[0].grams.table.shape == (45, 50)


@pytest.mark.parametrize("solver_name", ["paper", "damped"])
class TestDegenerateData:
    def fit(self, bags, labels, solver_name):
        return I2CDML(solver=solver_name, validate=False, weights=True).fit(bags, labels)

    def test_no_violated_triplet(self, solver_name):
        bags, labels = problems.make_bags(shift=50)
        model = self.fit(bags, labels, solver_name)
        assert max(model.history_[0]["violated"]) == 0
        np.testing.assert_array_equal(model.metrics_[0], [np.eye(4)] * 3)
        np.testing.assert_array_equal(model.weights_, 1)

    def test_rank_deficient(self, solver_name):
        bags, labels = problems.make_bags(d=2)
        wide = [np.c_[b.descriptors, b.descriptors, np.ones(len(b))] for b in bags]
        model = self.fit(wide, labels, solver_name)
        assert np.linalg.eigvalsh(model.metrics_).min() > -1e-9
        assert model.history_[0]["objective"][-1] < model.history_[0]["objective"][0]

    def test_all_descriptors_equal(self, solver_name):
        bags = [np.zeros((k + 1, 3)) for k in range(8)]
        assert self.fit(bags, [0, 1] * 4, solver_name).predict_proba(bags[:1]).tolist() == [
            [0.5, 0.5]
        ]

    @pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
    def test_any_scale(self, solver_name, scale):
        bags, labels = problems.make_bags()
        scaled = [Bag(bag.descriptors * scale) for bag in bags]
        plain, other = (self.fit(data, labels, solver_name) for data in (bags, scaled))
        np.testing.assert_allclose(other.metrics_, plain.metrics_, atol=1e-6)
        np.testing.assert_allclose(
            other.predict_proba(scaled), plain.predict_proba(bags), atol=1e-4
        )
