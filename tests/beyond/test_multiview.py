from dataclasses import replace

import numpy as np
import problems
import pytest
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from i2cdml import Bag, MultiView, load_model, make_method, save_model
from i2cdml.beyond import encoding
from i2cdml.beyond.encoding import Whitening, WhiteningEncoder, compute_whitening_axes
from i2cdml.beyond.fusion import CentroidDistance, fit_centroid_distances, fit_fusion_weights
from i2cdml.features.bag import GLOBAL_VIEW
from i2cdml.features.feature_set import FeatureSet
from i2cdml.learning import learner
from i2cdml.search import byte_search
from i2cdml.search.flat import FlatIndex
from i2cdml.search.matching import ClassNeighborSearch


def make_two_view_bags(seed=0, per_class=8, shift=1):
    """Return bags whose view 0 is discriminative, and whose view 1 is noise."""
    bags, labels = problems.make_bags(seed, per_class=per_class, d=12, shift=shift)
    rng = np.random.default_rng(seed)
    return [
        Bag(
            np.vstack([bag.descriptors, rng.normal(size=(5, 12))]),
            np.vstack([bag.positions, rng.random((5, 2))]),
            views=np.repeat([0, 1], [len(bag), 5]),
        )
        for bag in bags
    ], labels


@pytest.fixture
def fixed_whitening(monkeypatch):
    monkeypatch.setattr(encoding, "MIN_ROWS_PER_DIMENSION", 1)


def test_full_whitening_matches_scikit_learn():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(200, 5)) @ rng.normal(size=(5, 5))
    points -= points.mean(axis=0)
    ratios = points @ compute_whitening_axes(points, 1, 0) / PCA(whiten=True).fit_transform(points)
    np.testing.assert_allclose(np.abs(ratios), np.abs(ratios[0, 0]), rtol=1e-6)


@pytest.mark.parametrize("position_weight", [0, 1.3, 2])
def test_whitened_views_fit_the_byte_kernel(demo_bags, position_weight):
    train = FeatureSet.stack(demo_bags[0][::6])
    encoded = Whitening.fit(train.descriptors, 126, 0.8, position_weight).transform(train)
    assert (FlatIndex(encoded.descriptors).packed is not None) == byte_search.AVAILABLE


@pytest.mark.parametrize("weights", [False, True])
def test_distance_is_weighted_sum_of_views(weights):
    bags, labels = make_two_view_bags()
    model = MultiView(metric="euclidean", weights=weights, emphasis=False)
    model.fit(bags[:18], labels[:18])
    expected, queries = np.zeros(3), model.bank_.encoder.transform(bags[-1:])
    for share, component, query in zip(model.shares_, model.components_, queries):
        train, feature_weights = component.search.features, component.distance.weights
        for label in range(3):
            rows = np.flatnonzero(labels[train.image_ids] == label)
            costs = cdist(query.descriptors, train.descriptors[rows], "sqeuclidean")
            factors = 1 if feature_weights is None else feature_weights[rows[costs.argmin(axis=1)]]
            expected[label] += share * np.mean(factors * costs.min(axis=1))
    np.testing.assert_allclose(model.distances(bags[-1:])[0], expected, rtol=1e-5)


def test_attributions_sum_to_the_gap_and_index_the_training_rows():
    bags, labels = make_two_view_bags()
    bags = [replace(bag, views=np.r_[bag.views[:-1], -1]) for bag in bags]
    model = MultiView(grids=(1, 2)).fit(bags[:-1], labels[:-1])
    attributions = model.attribute_features(bags[-1], np.array([2, 0]))
    distances = model.distances(bags[-1:])[0]
    assert sum(each.gaps.sum() for each in attributions) == pytest.approx(
        distances[0] - distances[2]
    )
    matches = model.components_[2].search.match(model.bank_.encode(bags[-1:]).views[1])
    np.testing.assert_array_equal(
        model.train_.descriptors[attributions[2].rows], matches.database[matches.indices[[2, 0]]]
    )


def test_fusion_favors_the_discriminative_distance_in_any_unit():
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    distances = rng.normal(10, 1, (2, 300, 3))
    distances[0, np.arange(300), labels] -= 2
    weights = fit_fusion_weights(distances, labels, strength=1)
    assert weights[0] > 5 * weights[1] >= 0
    units = np.array([1e6, 1e-3])
    scaled = fit_fusion_weights(distances * units[:, None, None], labels, strength=1)
    np.testing.assert_allclose(scaled * units, weights, rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_probabilities_are_invariant_to_descriptor_scale(scale):
    bags, labels = make_two_view_bags()
    scaled = [replace(bag, descriptors=scale * (bag.descriptors + 1000)) for bag in bags]
    a, b = (MultiView().fit(x[:18], labels[:18]).predict_proba(x[18:]) for x in (bags, scaled))
    np.testing.assert_allclose(a, b, atol=0.02)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 2, 6), (2, 2, 2)])
def test_tiny_and_imbalanced_classes(sizes):
    bags, labels = make_two_view_bags()
    indices = problems.select_per_class(labels, sizes)
    train = [bags[index] for index in indices]
    model = MultiView().fit(train, labels[indices])
    assert (model.predict(train) == labels[indices]).all()
    np.testing.assert_allclose(model.predict_proba(bags).sum(axis=1), 1)


def test_large_update_equals_fit_under_the_old_whitening(fixed_whitening, monkeypatch):
    bags, labels = make_two_view_bags()
    model = MultiView().fit(bags[:12], labels[:12])
    encoder = model.bank_.encoder
    model.partial_fit(bags[6:21], labels[6:21])
    monkeypatch.setattr(WhiteningEncoder, "fit", lambda *_: encoder)
    expected = MultiView().fit(bags[:21], labels[:21]).predict_proba(bags)
    np.testing.assert_allclose(model.predict_proba(bags), expected)


@pytest.mark.parametrize("has_new_class", [False, True])
def test_small_update_neither_searches_nor_learns(
    fixed_whitening, monkeypatch, tmp_path, has_new_class
):
    monkeypatch.setattr(learner, "select_candidate", lambda options, *_, **__: len(options) - 1)
    bags, labels = make_two_view_bags(per_class=12)
    labels = np.r_[labels[:33], [-1] * 3] if has_new_class else labels
    original = MultiView().fit(bags[:33], labels[:33])
    save_model(original, tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.delattr(ClassNeighborSearch, "search_cells")
        model = load_model(tmp_path / "model").partial_fit(bags[33:], labels[33:])
    assert (model.predict(bags) == labels).all()
    assert model.chosen_ == original.chosen_
    assert original.calibration_.accuracy is not None and model.calibration_.accuracy is None
    assert model.left_out().shape == (36, 3 + has_new_class)


def test_single_image_updates_track_one_fit(fixed_whitening):
    bags, labels = make_two_view_bags(per_class=120, shift=0.45)
    bags = np.fromiter(bags, object)
    first = problems.select_per_class(labels, (30, 30))
    added = np.flatnonzero(labels == 2)[:11]  # too few to learn again
    model = MultiView().fit(bags[first], labels[first])
    for index in added:
        model.partial_fit(bags[[index]], labels[[index]])
    expected = MultiView().fit(bags[np.r_[first, added]], labels[np.r_[first, added]])
    assert model.validated_count_ == 60
    assert model.score(bags[90:], labels[90:]) > expected.score(bags[90:], labels[90:]) - 0.04


def test_whitening_from_few_features_is_estimated_again(tmp_path):
    bags, labels = make_two_view_bags()
    save_model(MultiView().fit(bags[:3], labels[:3]), tmp_path / "model")
    model = load_model(tmp_path / "model").partial_fit(bags[3:], labels[3:])
    np.testing.assert_allclose(model.distances(bags), MultiView().fit(bags, labels).distances(bags))


@pytest.mark.parametrize("params", [{"whitening": 0.1}, {"dimensions": 3}])
def test_update_rejects_changed_whitening(params):
    bags, labels = make_two_view_bags()
    model = MultiView().fit(bags[:21], labels[:21]).set_params(**params)
    with pytest.raises(ValueError, match="changed since the model was fitted"):
        model.partial_fit(bags, labels)


def test_classes_that_differ_only_in_color(demo):
    tints, labels = np.array([[1, 0.6, 0.6], [0.6, 0.8, 0.6], [0.7, 0.7, 1]]), np.arange(48) % 3
    images = [
        demo.images[5 * index].mean(axis=2, keepdims=True) / 255 * tints[label]
        for index, label in enumerate(labels)
    ]
    model = make_method("best-sift", step=32).fit(images[::2], labels[::2])
    assert model.score(images[1::2], labels[1::2]) > 0.9


@pytest.mark.parametrize("width", [5, 50])
def test_centroid_distance_matches_dense_whitening(width):
    rng, labels = np.random.default_rng(0), np.arange(21) % 3
    descriptors = rng.normal(size=(21, 1, width)) + labels[:, None, None]
    rows = descriptors[:, 0] / np.linalg.norm(descriptors[:, 0], axis=1, keepdims=True)
    means = np.array([rows[labels == label].mean(axis=0) for label in range(3)])
    scatter = (rows - means[labels]).T @ (rows - means[labels])
    metric = np.linalg.inv(scatter + np.trace(scatter) / width * np.eye(width))
    whitened = (rows - means.mean(axis=0)) @ np.linalg.cholesky(metric)
    whitened /= np.linalg.norm(whitened, axis=1, keepdims=True)
    centroids = [whitened[labels == label].sum(axis=0) for label in range(3)]
    actual = CentroidDistance.fit(descriptors, labels, [0]).compute(descriptors)
    np.testing.assert_allclose(actual, 2 * cdist(whitened, centroids, "cosine"), atol=1e-5)


def test_out_of_fold_centroid_distances_exclude_the_image():
    labels = np.r_[np.arange(40) % 2, 2]
    noise = np.random.default_rng(0).normal(size=(41, 2, 100))
    bank = replace(problems.make_bank(labels), global_descriptors=noise)
    for distance, out_of_fold in fit_centroid_distances(bank):
        held_out, in_sample = out_of_fold[:-1, :2], distance.compute(noise)[:-1, :2]
        assert np.mean(held_out.argmin(axis=1) == labels[:-1]) < 0.75
        assert np.mean(in_sample.argmin(axis=1) == labels[:-1]) > 0.9


def test_small_update_keeps_the_centroid_metric_and_counts_at_once(fixed_whitening):
    bags, labels = make_two_view_bags(per_class=12)
    labels = np.r_[labels[:33], [-1] * 3]  # the new class sorts first
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(36, 12)) + 2 * rng.normal(size=(4, 12))[labels]
    bags = [
        Bag(
            np.vstack([bag.descriptors, vector]),
            np.vstack([bag.positions, [0.5, 0.5]]),
            views=np.r_[bag.views, GLOBAL_VIEW],
        )
        for bag, vector in zip(bags, vectors)
    ]
    old = (model := MultiView().fit(bags[:33], labels[:33])).global_distances_[0]
    new = model.partial_fit(bags[33:], labels[33:]).global_distances_[0]

    root = np.eye(12) - old.axes @ old.axes.T
    whitened = (normalize(vectors) - old.center) @ root
    centroids = [normalize(whitened[labels == label]).sum(axis=0) for label in model.classes_]
    old_bias = np.broadcast_to(old.class_bias, 3)
    expected = 2 * cdist(whitened, centroids, "cosine") + np.r_[old_bias.mean(), old_bias]
    np.testing.assert_allclose(new.compute(vectors[:, None]), expected, atol=1e-5)


def test_incompatible_bags_are_rejected():
    bags, labels = make_two_view_bags()
    model = MultiView().fit(bags, labels)
    with pytest.raises(ValueError, match="no feature of the view 1"):
        model.predict([Bag(bags[0].descriptors, bags[0].positions)])
    with pytest.raises(ValueError, match="positions"):
        MultiView().fit([bag.descriptors for bag in bags], labels)
