import pickle

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_outlier_detector
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from i2cdml import Bag, OneClass, PatchSIFT, explain, load_model, make_method, save_model
from i2cdml.beyond import one_class
from i2cdml_book.synthetic_defects import draw_parts, draw_plate


def make_bags(count, seed=0, patch_count=60):
    noise = np.random.default_rng(seed).normal(size=(count, patch_count, 5))
    return list(noise * [9, 5, 3, 2, 1])


def add_anomaly(bag, magnitude=12):
    return bag + magnitude * np.outer(np.arange(len(bag)) < 3, [0, 0, 0, 0, 1])


def compute_leave_one_out_residuals(images):
    residuals = []
    for index, image in enumerate(images):
        others = np.vstack(images[:index] + images[index + 1 :])
        residuals.append(image - others[cdist(image, others).argmin(axis=1)])
    return np.vstack(residuals)


def get_stored_images(model):
    return [bag.descriptors.astype(float) for bag in model.bank_.views[0]]


@pytest.fixture(scope="module")
def cloth():
    """A pipeline fitted on 6 normal parts, and 6 more normal ones followed by 3 defective."""
    parts = draw_parts(12, 3, seed=100)
    model = make_method("one-class-sift", rotations=2)
    return model.fit([part.image for part in parts[:6]]), parts[6:]


@pytest.mark.parametrize(("whitening", "metric"), [(0, "sqeuclidean"), (1, "mahalanobis")])
def test_unlearned_costs_are_whitened_squared_distances(whitening, metric):
    query, *train = np.random.default_rng(0).normal(size=(7, 80, 3)) * [3, 2, 1.5]
    model = OneClass(whitening=whitening, metric=False, weights=False).fit(train)
    (finding,) = model.findings([query])
    options = {"VI": np.linalg.inv(np.cov(np.vstack(train).T))} if whitening else {}
    expected = cdist(query, np.vstack(train), metric, **options) ** (1 + whitening)
    assert np.corrcoef(finding.costs, expected.min(axis=1))[0, 1] > 0.99
    assert np.mean(finding.neighbours == expected.argmin(axis=1)) > 0.85


def test_metric_minimizes_one_class_objective():
    model = OneClass(whitening=0).fit(make_bags(6))
    residuals = compute_leave_one_out_residuals(get_stored_images(model))
    covariance = residuals.T @ residuals
    identity = np.eye(len(covariance))
    scatter = covariance / covariance.diagonal().mean() + one_class.METRIC_RIDGE * identity

    def compute_objective(flat_factor):
        factor = flat_factor.reshape(identity.shape)
        value = np.sum(scatter @ factor * factor) - 2 * np.linalg.slogdet(factor)[1]
        return value, 2 * (scatter @ factor - np.linalg.inv(factor).T).ravel()

    solution = minimize(compute_objective, 0.1 * identity.ravel(), jac=True, method="L-BFGS-B")
    expected, actual = solution.x.reshape(identity.shape), model.distances_[0].factor
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=0.01)


def test_costs_use_metric_and_neighbor_weights():
    model = OneClass().fit(make_bags(6))
    images, factor = get_stored_images(model), model.distances_[0].factor
    errors = np.square(compute_leave_one_out_residuals(images) @ factor).sum(axis=1)
    weights = (1 + errors / errors.mean()) ** -0.25
    (bag,) = model.bank_.encoder.transform([Bag(make_bags(1, seed=1)[0])])
    rows = cdist(bag.descriptors, np.vstack(images)).argmin(axis=1)
    residuals = bag.descriptors - np.vstack(images)[rows]
    expected = weights[rows] * np.square(residuals @ factor).sum(axis=1)
    np.testing.assert_allclose(model.findings(make_bags(1, seed=1))[0].costs, expected, rtol=0.01)


def test_left_out_scores_exclude_own_image():
    model = OneClass(metric=False, weights=False).fit(make_bags(9))
    costs = np.square(compute_leave_one_out_residuals(get_stored_images(model))).sum(axis=1)
    np.testing.assert_allclose(model.left_out_, np.sort(costs.reshape(9, -1))[:, -3:].mean(axis=1))


@pytest.mark.parametrize(("count", "rate"), [(8, 0.05), (16, 0.05), (30, 0.01), (100, 0.05)])
def test_threshold_has_target_false_positive_rate(count, rate):
    rng = np.random.default_rng(0)
    samples = rng.lognormal(7, 0.2, (1000, count))
    thresholds = np.array([one_class.estimate_threshold(each, rate) for each in samples])
    assert np.mean(rng.lognormal(7, 0.2, (500, 1)) > thresholds) == pytest.approx(rate, rel=0.5)


def test_threshold_is_robust_to_one_outlier():
    scores = np.random.default_rng(0).lognormal(7, 0.1, 20)
    expected = one_class.estimate_threshold(scores, 0.05)
    assert one_class.estimate_threshold([*scores, 1e6], 0.05) == pytest.approx(expected, rel=0.05)


def test_outlier_is_named_and_excluded_unless_disabled():
    bags = make_bags(12)
    bags[4] = Bag(add_anomaly(bags[4], 30), name="parts/wrong.png")
    model = OneClass().fit(bags)
    assert [name for name, _ in model.outliers_] == ["parts/wrong.png"]
    assert (len(model.bank_), model.changes_.added, model.changes_.skipped) == (11, 11, 1)
    assert model.predict([bags[4]]) == [-1]
    model.set_params(reject_outliers=False).partial_fit([bags[4]])
    assert model.predict([bags[4]]) == [1] and model.outliers_ == []
    model.set_params(reject_outliers=True).partial_fit(make_bags(1, seed=1))
    assert "parts/wrong.png" in model.bank_.names


def test_failure_after_outlier_removal_keeps_fitted_model(monkeypatch):
    model, queries = OneClass().fit(make_bags(12)), make_bags(3, seed=2)
    expected, fit_bank = model.score_samples(queries), OneClass._fit_bank

    def fail_second_pass(self, bank, copy_counts):
        if len(bank) == 13:
            raise MemoryError
        return fit_bank(self, bank, copy_counts)

    monkeypatch.setattr(OneClass, "_fit_bank", fail_second_pass)
    normal, defective = make_bags(2, seed=1)
    with pytest.raises(MemoryError):
        model.partial_fit([normal, add_anomaly(defective, 30)])
    assert len(model.bank_) == 12
    np.testing.assert_array_equal(model.score_samples(queries), expected)


@pytest.mark.parametrize(("count", "expected"), [(3, 0.25), (9, 0.1), (30, 0.05)])
def test_supported_rate_depends_on_part_count(count, expected):
    model = OneClass(reject_outliers=False).fit(make_bags(count))
    assert model.supported_false_alarms_ == pytest.approx(expected)


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_calibration_maximizes_recall_within_rate(rate):
    model, labels = OneClass(rate).fit(make_bags(8)), np.arange(40) >= 20
    bags = make_bags(40, seed=1)
    bags[20:] = map(add_anomaly, bags[20:], np.linspace(0, 9, 20))
    scores = -model.score_samples(bags)
    allowed = [bound for bound in scores if np.mean(scores[:20] > bound) <= rate]
    for _ in range(2):
        is_rejected = model.calibrate(bags, labels).predict(bags) == -1
        assert is_rejected[20:].mean() == np.mean(scores[20:] > min(allowed))
    assert is_rejected[:20].mean() <= rate
    scores = -model.score_samples(bags)
    for point in model.operating_points_:
        rates = 100 * np.mean(scores.reshape(2, 20) > point["threshold"], axis=1)
        assert [point["false_alarms"], point["caught"]] == pytest.approx(rates)
        assert point["chosen"] == (point["threshold"] == pytest.approx(1))
    assert model.partial_fit(make_bags(1, seed=2)).operating_points_ is None


def test_mask_locates_defect_at_original_size(cloth):
    model, parts = cloth
    for part in parts[6:]:
        mask = explain(model, part.image).compute_mask()
        assert mask.shape == part.mask.shape and (mask & part.mask).any() and mask.mean() < 0.1


def test_mask_is_empty_only_for_accepted_images(cloth):
    model, parts = cloth
    ramp, blank = np.tile(np.arange(150, dtype=np.uint8), (99, 1)), np.full((99, 99), 9, np.uint8)
    maps = [explain(model, image) for image in [ramp, blank, *(part.image for part in parts[:6])]]
    is_rejected = [not each.finding.familiar for each in maps]
    assert is_rejected[:2] == [True, True] and sum(is_rejected[2:]) <= 1
    assert [each.compute_mask().any() for each in maps] == is_rejected
    assert maps[0].compute_heatmap().shape == ramp.shape


def test_one_image_suffices_through_rotated_copies():
    train, normal, _, spotted = draw_parts(2, 2, seed=100)
    model = make_method("one-class-sift").fit([train.image])
    scores = -model.score_samples([normal.image, spotted.image])
    assert scores[1] > max(1, scores[0]) and model[-1].supported_false_alarms_ == 0.5


def test_blank_and_repeated_images_are_skipped(cloth):
    model, parts = cloth
    blanks = [np.zeros((40, width), np.uint8) for width in (40, 60, 80)]
    blanks[0][5, 5] = 40
    fitted = clone(model).fit([*blanks, parts[0].image, parts[1].image, parts[1].image])
    assert (fitted[-1].changes_.added, fitted[-1].changes_.skipped) == (2, 4)
    assert fitted.predict(blanks[:1]) == [-1]


def test_only_aligned_images_are_restricted_and_only_others_rotated(cloth):
    rng = np.random.default_rng(0)
    plates = make_method("one-class-sift").fit([draw_plate(rng) for _ in range(4)])[-1]
    for detector, grids, copy_count in [(plates, [1, 16], 1), (cloth[0][-1], [1], 2)]:
        assert [distance.search.grid for distance in detector.distances_] == grids
        assert set(detector.bank_.views[0].sizes) == {copy_count * 28**2}


def test_rotated_features_keep_original_positions():
    image = np.zeros((224, 224, 3), np.uint8)
    image[50:66, 140:156, 0] = 255
    bag = PatchSIFT().describe(image)
    for angle in (0, 45, 90, 200):
        rotated = bag.describe_rotated(angle)
        reddest = rotated.descriptors[:, -5].argmax()
        np.testing.assert_allclose(224 * rotated.positions[reddest], [148, 58], atol=8)


@pytest.mark.parametrize("shape", [(224, 384), (224, 392), (400, 1000)])
def test_tiles_cover_image_without_seams(shape):
    class CellMeans(PatchSIFT):
        def describe_tile(self, pixels):
            assert max(pixels.shape) <= 8 * self.max_tile_side
            return pixels.reshape(len(pixels) // 8, 8, -1, 8, 3).mean(axis=(1, 3))

    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    expected = image.reshape(shape[0] // 8, 8, -1, 8, 3).mean(axis=(1, 3)).reshape(-1, 3) / 255
    np.testing.assert_allclose(CellMeans(999).describe(image).descriptors, expected, atol=1e-5)


def test_partial_fit_from_few_images_equals_fit():
    bags = make_bags(9, patch_count=10)
    model = OneClass(reject_outliers=False)
    grown = clone(model).partial_fit(bags[:3]).partial_fit(bags[3:])
    np.testing.assert_allclose(grown.left_out_, model.fit(bags).left_out_)
    assert len(grown.partial_fit(make_bags(5, seed=1) + bags[:2]).bank_) == 14


def test_saved_model_keeps_scores_and_can_grow(cloth, tmp_path):
    model, parts = cloth
    images = [part.image for part in parts]
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    np.testing.assert_array_equal(loaded.score_samples(images), model.score_samples(images))
    assert len(loaded[-1].partial_fit(loaded[0].transform(images[:1])).bank_) == 7


def test_scikit_learn_conventions():
    model, new = OneClass(false_alarms=0.3), make_bags(20, seed=1)
    assert is_outlier_detector(model)
    with pytest.raises(NotFittedError):
        model.predict(new)
    model = pickle.loads(pickle.dumps(clone(model).fit(iter(make_bags(12)))))
    decisions = model.decision_function(new)
    np.testing.assert_allclose(decisions, model.score_samples(new) - model.offset_)
    assert model.predict(new).tolist() == np.sign(decisions).tolist()
    assert set(model.predict(new)) == {1, -1} and model.predict([]).shape == (0,)


def test_cross_validation_trains_on_normal_images_only():
    y = np.tile([1, 1, -1], 6)
    bags = [bag if label == 1 else add_anomaly(bag) for bag, label in zip(make_bags(18), y)]
    assert cross_val_score(OneClass(), bags, y, cv=3, scoring="roc_auc").tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OneClass(false_alarms=np.nan).fit(make_bags(4)), "`false_alarms` must be"),
        (lambda: OneClass(false_alarms=0).fit(make_bags(4)), "`false_alarms` must be"),
        (lambda: OneClass(whitening=2).fit(make_bags(4)), "`whitening` must be"),
        (lambda: OneClass().fit([]), "1 or more images"),
        (lambda: OneClass().fit(make_bags(1) * 8), "2 distinct images"),
        (lambda: OneClass().fit(make_bags(4), [0, 0, 1, 1]), "got 2 classes"),
        (lambda: OneClass().fit(make_bags(4)).predict([np.ones((9, 2))]), "5 columns, got 2"),
        (lambda: OneClass().fit(make_bags(4)).calibrate(make_bags(2), [0, 0]), "and defective"),
        (lambda: PatchSIFT(resolution=0).describe(np.eye(9)), "`resolution` must be"),
        (lambda: PatchSIFT().describe(np.ones((1, 400))), "would exceed 65000 pixels"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_few_parts_aim_at_the_announced_rate():
    rng, rates = np.random.default_rng(0), []
    for _ in range(40):
        bags = rng.normal(size=(24, 40, 4)) * rng.lognormal(0, 0.2, (24, 1, 1))
        model = OneClass().fit(bags[:4])
        rates.append(np.mean(model.predict(bags[4:]) == -1))
    assert model.supported_false_alarms_ == 0.2
    assert np.mean(rates) == pytest.approx(0.2, abs=0.1)
