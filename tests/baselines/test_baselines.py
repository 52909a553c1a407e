import pickle

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from skimage.feature import fisher_vector
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.mixture import GaussianMixture
from sklearn.utils import estimator_checks

from i2cdml import Bag, make_method
from i2cdml.baselines.codebook import BagOfWords, DiagonalMixture, FisherVectors
from i2cdml.baselines.embeddings import LinearProbe
from i2cdml.baselines.variants import LocalNBNN, Uncorrected
from i2cdml.features.bag import GLOBAL_VIEW

ESTIMATORS = [
    BagOfWords(words=6),
    FisherVectors(components=3, random_state=np.random.RandomState(0)),
    LocalNBNN(grids=2, random_state=np.random.RandomState(0)),
    LinearProbe(inputs="all", c_values=30),
]
for_each_estimator = pytest.mark.parametrize(
    "estimator", ESTIMATORS, ids=lambda e: type(e).__name__
)


def make_bags(labels, seed=0, separation=20):
    """Return bags of 2 global and 18 local descriptors, whose mean depends on the label."""
    rng, view_ids = np.random.default_rng(seed), np.repeat([GLOBAL_VIEW, 0], [2, 18])
    means = 100 + separation * np.eye(4)[labels, None]
    descriptors = rng.normal(means, 5, (len(labels), 20, 4)).astype(np.uint8)
    return [Bag(rows, rng.random((20, 2)), views=view_ids) for rows in descriptors]


@for_each_estimator
@pytest.mark.parametrize(
    "check_name",
    [
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_valid_tag_types",
        "check_mixin_order",
        "check_do_not_raise_errors_in_init_or_set_params",
    ],
)
def test_estimator_checks_that_need_no_feature_matrix(estimator, check_name):
    getattr(estimator_checks, check_name)(type(estimator).__name__, type(estimator)())


@for_each_estimator
@pytest.mark.parametrize("class_count", [2, 3])
def test_fit_learns_string_labels_and_pickles(estimator, class_count):
    labels = np.arange(12) % class_count
    names = np.array(["c", "a", "b"])[labels]
    model = pickle.loads(pickle.dumps(clone(estimator).fit(iter(make_bags(labels)), names)))
    assert model.classes_.tolist() == sorted(set(names))
    np.testing.assert_array_equal(model.predict(make_bags(labels, seed=1)), names)


@for_each_estimator
def test_invalid_input_is_rejected(estimator):
    bags = make_bags([0, 1] * 2)
    with pytest.raises(NotFittedError):
        clone(estimator).predict(bags)
    for y, message in [
        ([0, 1, 0], "3 labels"),
        ([0] * 4, "2 classes"),
        ([0.5, 1.1] * 2, "Unknown label type"),
    ]:
        with pytest.raises(ValueError, match=message):
            clone(estimator).fit(bags, y)
    for name in estimator.get_params():
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            clone(estimator).set_params(**{name: np.nan}).fit(bags, [0, 1] * 2)


def test_bag_of_words_kernel_is_the_pyramid_match():
    labels = np.arange(6) % 3
    bags = make_bags(labels, separation=3)
    model = BagOfWords(words=(5,)).fit(bags, labels)

    def count_matches(grid):
        counts = np.zeros((2, grid, grid, 5))
        for index, bag in enumerate(bags[:2]):
            for descriptor, (x, y) in zip(bag.descriptors.astype(float), bag.positions):
                word = ((model.codebook_ - descriptor) ** 2).sum(axis=1).argmin()
                counts[index, int(y * grid), int(x * grid), word] += 1 / len(bag)
        return counts.min(axis=0).sum()

    coarse, medium, fine = map(count_matches, (1, 2, 4))
    expected = fine + (medium - fine) / 2 + (coarse - medium) / 4
    np.testing.assert_allclose(model._compute_kernel(bags[:1])[0, 1], expected, rtol=1e-5)


@pytest.mark.parametrize("k", [1, 3, 8])
def test_local_nbnn_matches_the_published_loop(k):
    """With one feature in each training image, no two neighbors share a partition."""
    rng, labels = np.random.default_rng(0), np.arange(36) % 3
    points, queries = rng.normal(size=(36, 4)), rng.normal(size=(30, 9, 4))
    distances = np.zeros((len(queries), 3))
    for totals, query in zip(distances, queries):
        for costs in cdist(query, points, "sqeuclidean"):
            *neighbors, background = np.argsort(costs)[: k + 1]
            for label in set(labels[neighbors]):
                totals[label] += (
                    costs[neighbors][labels[neighbors] == label].min() - costs[background]
                )
    model = LocalNBNN(grids=(1,), neighbours=(k,)).fit(points[:, None], labels)
    np.testing.assert_array_equal(model.predict(queries), distances.argmin(axis=1))


def test_fisher_vector_matches_scikit_image():
    rows = np.random.default_rng(0).normal(size=(300, 4))
    reference = GaussianMixture(3, covariance_type="diag", random_state=0).fit(rows)
    mean_gradients, std_gradients = fisher_vector(rows[:40], reference)[3:].reshape(2, 3, 4)
    expected = np.hstack([mean_gradients, -std_gradients]).ravel()  # It negates the second.
    expected = np.sign(expected) * np.sqrt(np.abs(expected) / np.abs(expected).sum())
    mixture = DiagonalMixture(reference.weights_, reference.means_, reference.precisions_)
    weights = 1.0 * (np.arange(300) < 40)
    np.testing.assert_allclose(mixture.compute_fisher_vector(rows[:40]), expected, atol=1e-3)
    np.testing.assert_allclose(mixture.compute_fisher_vector(rows, weights), expected, atol=1e-3)
    assert not mixture.compute_fisher_vector(rows[:0]).any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_step_matches_scikit_learn():
    rows = np.random.default_rng(0).integers(-30, 30, (500, 4))
    initial = DiagonalMixture(np.array([0.2, 0.3, 0.5]), rows[:3] * 1.0, np.full((3, 4), 0.01))
    params = dict(zip(["weights_init", "means_init", "precisions_init"], initial))
    reference = GaussianMixture(3, covariance_type="diag", reg_covar=1, max_iter=1, **params)
    reference.fit(rows)
    expected = reference.weights_, reference.means_, reference.precisions_
    for actual, expected_values in zip(initial.run_em_step(rows), expected):
        np.testing.assert_allclose(actual, expected_values, rtol=1e-3)


@pytest.mark.slow
def test_balancing_improves_fisher_on_imbalanced_classes(demo):
    train, test = demo.draw((16, 2, 2), test=8, seed=100)
    models = [make_method("fisher", components=16, step=24, balancing=b) for b in (0, 0.75)]
    plain, balanced = (
        model.fit(train.images, train.target).score(test.images, test.target) for model in models
    )
    assert balanced > plain


@pytest.mark.parametrize(("token", "name"), [(0, "class token"), (1, "mean token")])
def test_probe_selects_the_informative_token(token, name):
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    tokens = rng.normal(size=(60, 2, 20))
    tokens[np.arange(60), token, labels] += 6
    bags = [Bag(pair, views=np.full(2, GLOBAL_VIEW)) for pair in tokens]
    probe = LinearProbe(c_values=(3, 300)).fit(bags[:30], labels[:30])
    assert probe.chosen_["inputs"] == name and probe.score(bags[30:], labels[30:]) > 0.9


def test_probe_fits_one_image_per_class():
    probe = LinearProbe().fit(make_bags([0, 1, 2], separation=60), [0, 1, 2])
    assert probe.chosen_ == {"inputs": "class token", "C": 30_000}
    assert probe.predict(make_bags([2, 0, 1], seed=1, separation=60)).tolist() == [2, 0, 1]


def test_uncorrected_has_no_class_bias():
    labels = np.repeat([0, 1], [10, 3])
    model = Uncorrected(metric="euclidean", weights=False).fit(make_bags(labels), labels)
    assert not np.any(model.components_[0].distance.class_bias)
