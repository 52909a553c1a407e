import cv2
import numpy as np
import problems
import pytest

from i2cdml import I2CDML, NBNN, MultiView, make_method
from i2cdml.classifiers.calibration import ScoreNormalizer
from i2cdml.features.image_record import ImageRecord


@pytest.mark.parametrize("count", [6, 19, 200])
def test_false_positive_rate_is_five_percent(count):
    rng, rates = np.random.default_rng(0), []
    for _ in range(300):
        normalizer = ScoreNormalizer.fit(rng.normal(size=count), [ImageRecord()])
        rates.append(np.mean(rng.normal(size=200) > normalizer.threshold))
    assert np.mean(rates) == pytest.approx(0.05, abs=0.012)


@pytest.mark.parametrize("model", [NBNN(), I2CDML(weights=True), MultiView(position_weight=0)])
def test_unknown_class_is_neither_familiar_nor_confident(model):
    bags, labels = problems.make_bags(classes=4, per_class=100, size=(20, 21), d=12, shift=1.5)
    bags = np.fromiter(bags, object)
    model.fit(bags[labels < 3][:120], labels[labels < 3][:120])
    known, unknown = model.answers(bags[labels < 3][120:]), model.answers(bags[labels == 3])
    assert 0.89 < known.familiar.mean() < 0.995 and unknown.familiar.mean() < 0.1
    assert unknown.probabilities.max(axis=1).mean() < 0.7 < known.probabilities.max(axis=1).mean()


@pytest.mark.parametrize("name", ["nbnn", "i2cdml", "best-sift"])
@pytest.mark.parametrize("count", [1, 5])
def test_a_blank_frame_is_never_familiar_or_confident(demo, name, count):
    train = demo.split(count, 1)[0]
    describer, model = make_method(name, step=24).fit(train.images, train.labels)
    noise = np.random.default_rng(0).integers(0, 5, (120, 160, 3), np.uint8)
    answers = model.answers(describer.transform([0 * noise, 0 * noise + 255, noise, noise + 120]))
    assert not answers.familiar.any() and answers.probabilities.max() < 0.18


@pytest.mark.parametrize("model", [NBNN(), I2CDML()])
def test_left_out_distances_are_those_of_a_model_without_the_image(model):
    bags, labels = problems.make_bags(per_class=40)  # more than NBNN calibrates on
    expected = NBNN().fit(bags[:-1], labels[:-1]).distances(bags[-1:])[0]
    left_out = model.fit(bags, labels).left_out()
    np.testing.assert_allclose(left_out[-1], expected)
    assert np.isfinite(left_out).all()


@pytest.mark.parametrize("class_count", [2, 6])
def test_noise_stripes_and_ramps_are_neither_familiar_nor_confident(demo, class_count):
    train = demo.some_classes(class_count).split(10, 1, seed=100)[0]
    describer, model = make_method("best-sift", step=24).fit(train.images, train.labels)
    noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    smooth_noise = cv2.resize(noise[:12, :12], (128, 128), interpolation=cv2.INTER_CUBIC)
    ramp = np.tile(np.arange(0, 256, 2, np.uint8), (128, 1))
    answers = model.answers(describer.transform([noise, smooth_noise, noise[[0] * 128], ramp]))
    assert not answers.familiar.any() and answers.probabilities.max() < 0.7


def test_nearest_image_of_a_training_image_is_itself():
    bags, labels = problems.make_bags()
    answers = MultiView().fit(bags, labels).answers(bags)
    assert answers.nearest_images[:, 0].tolist() == list(range(len(bags)))


@pytest.mark.parametrize("model", [NBNN(), MultiView(position_weight=0, metric="euclidean")])
def test_accuracy_and_confidence_are_unbiased_for_small_classes(model):
    errors = []
    for seed, sizes in enumerate([(2,) * 6, (3,) * 6, (12, 2, 2, 2, 2, 2)] * 6):
        bags, labels = problems.make_bags(seed, 6, per_class=22, size=(15, 16), d=10, shift=0.25)
        bags, train = np.fromiter(bags, object), problems.select_per_class(labels, sizes)
        answers = model.fit(bags[train], labels[train]).answers(bags[72:])
        estimates = model.calibration_.accuracy, 100 * answers.probabilities.max(axis=1).mean()
        errors.append(np.subtract(estimates, 100 * np.mean(answers.labels == labels[72:])))
        low, high = model.calibration_.interval
        assert low <= model.calibration_.accuracy <= high
    assert np.abs(np.mean(errors, axis=0)).max() < 10
