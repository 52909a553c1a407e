import numpy as np
import problems
import pytest
from scipy.spatial.distance import cdist

from i2cdml import NBNN, Bag, MultiView, load_model, save_model
from i2cdml.beyond.query_weighting import COST_STD_OFFSET, QueryWeighting, WeightedSearch
from i2cdml.classifiers.component import fit_component, fit_size_effect
from i2cdml.features.feature_set import FeatureSet
from i2cdml.learning.distance import LearnedDistance
from i2cdml.learning.objective import GramCache, Triplets


def make_weighted_search(bags, labels):
    bank = problems.make_bank(labels, bags=bags)
    return WeightedSearch(bank, exact=True, weighting=QueryWeighting(evenness=2, focus=4))


def make_scaled_bags():
    bags, labels = problems.make_bags()
    return [Bag(20 * bag.descriptors, bag.positions) for bag in bags], labels


def make_radial_bags(seed, is_informative):
    """Return bags whose features carry the class only at radii where `is_informative` holds."""
    rng, labels = np.random.default_rng(seed), np.arange(90) % 3
    bags = []
    for label in labels:
        positions, descriptors = rng.random((60, 2)), rng.normal(size=(60, 8))
        inside = is_informative(np.hypot(*(positions - 0.5).T))
        descriptors[inside, label] += 1.2
        descriptors[~inside, rng.integers(3)] += 1.2
        bags.append(Bag(descriptors, positions.astype(np.float32)))
    return bags, labels


def test_the_distance_is_a_weighted_mean_of_the_costs():
    (query, *bags), (_, *labels) = make_scaled_bags()
    class_features = [
        np.vstack([b.descriptors for b, y in zip(bags, labels) if y == c]) for c in range(3)
    ]
    costs = np.array(
        [
            cdist(query.descriptors, features, "sqeuclidean").min(axis=1)
            for features in class_features
        ]
    )
    central = np.exp(-4 * ((query.positions - 0.5) ** 2).sum(axis=1))
    expected = np.average(
        costs, axis=1, weights=central / (costs.std(axis=0) + COST_STD_OFFSET) ** 2
    )
    matches = make_weighted_search(bags, np.array(labels)).match(FeatureSet.stack([query]))
    np.testing.assert_allclose(LearnedDistance().compute(matches)[0], expected, rtol=1e-5)


def test_solver_and_prediction_distances_agree():
    search = make_weighted_search(*make_scaled_bags())
    matches, factors = search.match_training(), np.random.default_rng(0).normal(size=(3, 4, 4))
    metrics = factors @ factors.mT
    euclidean = LearnedDistance().compute(matches)
    grams = GramCache(
        matches, euclidean, 1.0, diagonal=False, tolerance=1e9, shortlist_size=euclidean.shape[1]
    )
    actual = grams.update_active_set(metrics, Triplets(search.bank, 0.1))
    np.testing.assert_allclose(actual, LearnedDistance(metrics).compute(matches), rtol=1e-4)


@pytest.mark.parametrize("central", [True, False])
def test_center_prior_is_selected_only_if_informative(central, tmp_path):
    bags, labels = make_radial_bags(0, lambda r: (r < 0.3) == central)
    params = {"metric": "euclidean", "weights": False}
    model = MultiView(**params).fit(bags, labels)
    assert (model.chosen_["focus"][0] > 0) == central
    if central:
        test = make_radial_bags(1, lambda r: r < 0.3)
        unweighted = MultiView(**params, emphasis=False).fit(bags, labels)
        assert model.score(*test) > unweighted.score(*test) + 0.15
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    np.testing.assert_array_equal(loaded.distances(bags[:5]), model.distances(bags[:5]))


def test_size_correction_keeps_random_labels_near_chance():
    """High evenness nearly ties the classes, so an overstated correction would decide them all."""
    accuracies, labels = [], np.arange(18) % 3
    for seed in range(4):
        bags = 20 * np.random.default_rng(seed).normal(size=(18, 200, 20))
        bank = problems.make_bank(labels, bags=bags)
        search = WeightedSearch(bank, exact=True, weighting=QueryWeighting(evenness=4))
        fit = fit_component(search, NBNN().get_learning_params())
        distances = fit_size_effect(fit.component).correct_leave_one_out(fit.leave_one_out)
        accuracies.append(np.mean(distances.argmin(axis=1) == labels))
    assert np.mean(accuracies) == pytest.approx(1 / 3, abs=0.17)
