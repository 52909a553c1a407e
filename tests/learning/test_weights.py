from dataclasses import replace

import numpy as np
import problems
import pytest

from i2cdml import paper
from i2cdml.learning.distance import average_costs, compute_costs
from i2cdml.learning.learner import LearningParams, MetricLearner
from i2cdml.learning.objective import Triplets
from i2cdml.learning.weights import learn_weights


@pytest.mark.parametrize(("margin", "penalty"), [(0.2, 0.3), (2.0, 5.0)])
def test_weights_match_general_solver(margin, penalty):
    cp = pytest.importorskip("cvxpy")
    bags, labels = problems.make_bags(per_class=3)
    gaps, database = paper.weight_gaps(bags, labels, 1, None), paper.all_features(bags)
    w = cp.Variable(len(database), nonneg=True)
    cost = penalty * margin * len(database) / len(bags)
    cp.Problem(
        cp.Minimize(cp.sum_squares(w - 1) / 2 + cost * cp.sum(cp.pos(margin - gaps @ w)))
    ).solve()

    matches = problems.match_training(bags, labels)
    triplets = Triplets(problems.make_bank(labels), margin)
    np.testing.assert_allclose(paper.learn_weights(gaps, margin, cost, 5000), w.value, atol=5e-3)
    actual = learn_weights(matches, compute_costs(matches), triplets, penalty, 2000)
    np.testing.assert_allclose(actual, w.value, atol=5e-3)
    assert (actual.min() == 0) == (margin > 1)


@pytest.mark.parametrize("shortlist_size", [2, 4])
def test_shortlist_gives_weights_of_its_triplets_alone(shortlist_size):
    bags, labels = problems.make_bags(classes=6, per_class=3)
    params = LearningParams(
        weights=True, max_steps=3, validate=False, max_shortlist_size=shortlist_size
    )
    learner = MetricLearner(problems.match_training(bags, labels), problems.make_bank(labels))
    distance = learner.fit(params).distance
    assert max(distance.history["active"]) <= (shortlist_size - 1) * len(bags)

    distances = np.array([paper.distances(bag, bags, labels, 1, distance.metrics) for bag in bags])
    negatives = distances[~paper.own_class(labels)].reshape(len(bags), -1)
    is_rival = negatives < np.sort(negatives)[:, [shortlist_size - 1]]
    gaps = paper.weight_gaps(bags, labels, 1, distance.metrics)[is_rival.ravel()]
    penalty = 2 * params.weight_margin * gaps.shape[1] / len(bags)
    expected = paper.learn_weights(gaps, params.weight_margin, penalty, 5000)
    np.testing.assert_allclose(distance.weights, expected, atol=0.01)


@pytest.mark.parametrize(
    "changes",
    [{"metric": "euclidean"}, {"metric": "diagonal"}, {"metric": "shared"}, {"max_steps": 0}],
)
def test_shortlist_applies_only_where_full_metrics_are_learned(changes):
    bags, labels = problems.make_bags(classes=6, per_class=3)
    params = replace(LearningParams(weights=True, max_steps=3, validate=False), **changes)
    learner = MetricLearner(problems.match_training(bags, labels), problems.make_bank(labels))
    expected = learner.fit(params).distance
    actual = learner.fit(replace(params, max_shortlist_size=2)).distance
    assert np.ptp(expected.weights) > 0
    np.testing.assert_array_equal(actual.weights, expected.weights)


def test_unit_weights_equal_no_weights():
    matches = problems.match_training(*problems.make_bags())
    costs, ones = compute_costs(matches), np.ones(len(matches.database))
    np.testing.assert_allclose(average_costs(matches, costs, ones), average_costs(matches, costs))
