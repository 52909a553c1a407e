"""Incremental learning beside one fit, and the defaults on cases that are hard for learning."""

from dataclasses import replace

import cv2
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import balanced_accuracy_score

from benchmarks.tools import DEVELOPMENT_SEED, load_development_split, make_comparison
from i2cdml import I2CDML, DenseSIFT, load_dataset, make_method
from i2cdml.experiments.jobs import time_call
from i2cdml.experiments.studies import LEARNERS
from i2cdml.features.feature_set import FeatureSet
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.distance import LearnedDistance
from i2cdml.learning.learner import LearningParams, MetricLearner
from i2cdml.search.matching import ClassNeighborSearch

MAX_TEST_IMAGES = 60  # of each class, in `measure_safety`


def compute_accuracy(labels, predictions):
    return 100 * balanced_accuracy_score(labels, predictions)


def measure_incremental():
    """Fit I2CDML on Scene-15 at once, and with every tenth image added by `partial_fit`."""
    describer, train, test = load_development_split("scene15", test=100)
    bags, labels = np.fromiter(describer.fit_transform(train.images), object), train.target
    test_bags = describer.transform(test.images)
    is_new = np.arange(len(bags)) % 10 == 0
    initial = I2CDML().fit(bags[~is_new], labels[~is_new])
    runs = {
        "from scratch": time_call(I2CDML().fit, bags, labels),
        "adding a tenth of the images": time_call(
            initial.partial_fit, bags[is_new], labels[is_new]
        ),
    }
    rows = []
    for case, (model, seconds) in runs.items():
        accuracy = compute_accuracy(test.target, model.predict(test_bags))
        rows.append({"case": case, "seconds": seconds, "accuracy": accuracy})
    return {"rows": rows}


def measure_sequential(images_per_class=20, update_count=100):
    """Compare best-sift after `update_count` updates of one image with one fit, on Scene-15.

    The updates come in random order, and include all the images of the last two classes.
    """
    _, train, test = load_development_split("scene15", images_per_class, test=100)
    describer, reference = make_method("best-sift")
    _, model = make_method("best-sift")
    bags, labels = np.fromiter(describer.fit_transform(train.images), object), train.target
    rng = np.random.default_rng(DEVELOPMENT_SEED)
    is_new_class = labels >= labels.max() - 1
    order = np.lexsort([rng.random(len(labels)), is_new_class])
    initial, updates = np.split(order, [-update_count])

    reference.fit(bags, labels)
    model.fit(bags[initial], labels[initial])
    for index in rng.permutation(updates):
        model.partial_fit(bags[[index]], labels[[index]])
    test_bags = describer.transform(test.images)
    expected = compute_accuracy(test.target, reference.predict(test_bags))
    actual = compute_accuracy(test.target, model.predict(test_bags))
    quantity = f"accuracy after {update_count} updates less one fit, points"
    return {
        "fit_accuracy": expected,
        "update_accuracy": actual,
        "comparisons": [make_comparison(quantity, actual - expected, "at least -0.5")],
    }


def measure_shortlist(seeds=(100, 101)):
    """Learn metrics and weights on Caltech-101 at 5x5, with and without the shortlist."""
    dataset, rows = load_dataset("caltech101"), []
    describer = DenseSIFT(max_side=dataset.protocol.max_side)
    for seed in seeds:
        train, test = dataset.split(seed=seed)
        bank, _ = MemoryBank().add(describer.fit_transform(train.images), train.target)
        search = ClassNeighborSearch(bank, grid=5)
        matches = search.match_training()
        test_matches = search.match(FeatureSet.stack(describer.transform(test.images)))
        for size in (len(bank.classes), LearningParams.max_shortlist_size):
            params = LearningParams(weights=True, max_shortlist_size=size)
            result, seconds = time_call(MetricLearner(matches, bank).fit, params)
            predictions = result.distance.compute(test_matches).argmin(axis=1)
            accuracy = compute_accuracy(test.target, predictions)
            rows.append({"seed": seed, "size": size, "seconds": seconds, "accuracy": accuracy})
    return {"rows": rows}


def generate_hard_cases():
    """Yield a name, bags, their labels, and the number of training images of each class."""
    digits = load_digits()
    images = [cv2.resize(image, (48, 48), interpolation=cv2.INTER_CUBIC) for image in digits.images]
    bags = DenseSIFT().fit_transform(images)
    imbalanced_sizes = [1, 2, 3, 5, 8, 12, 20, 40, 80, 100]
    yield "Enlarged digits, 30 images a class", bags, digits.target, [30] * 10
    yield "Enlarged digits, 5 images a class", bags, digits.target, [5] * 10
    yield "Enlarged digits, 1 to 100 images a class", bags, digits.target, imbalanced_sizes

    _, scenes, _ = load_development_split("scene15", train=60, test=1)
    bags = DenseSIFT(max_side=96).fit_transform(scenes.images)
    yield "Scene-15, 2 classes", bags, scenes.target, [10, 0, 0, 0, 0, 0, 0, 10]
    yield "Scene-15, 2 images a class", bags, scenes.target, [2] * 15
    yield "Scene-15, 3 or 30 images a class", bags, scenes.target, [3, 30] * 7

    _, objects, _ = load_development_split("caltech101", train=15, test=1)
    bags = DenseSIFT(max_side=96).fit_transform(objects.images)
    yield "Caltech-101, 100 classes", bags, objects.target, [5] * 100


def evaluate_learners(bags, labels, class_sizes, seed):
    """Return the accuracies of LEARNERS on one random split with `class_sizes` training images."""
    rng, train, test = np.random.default_rng(seed), [], []
    for label, size in enumerate(class_sizes):
        indices = rng.permutation(np.flatnonzero(labels == label))
        if size:
            train.extend(indices[:size])
            test.extend(indices[size : size + MAX_TEST_IMAGES])
    model = I2CDML(weights=True).fit(bags[train], labels[train])
    (component,) = model.components_
    matches = component.search.match(FeatureSet.stack(bags[test]))
    # Without its weights the distance is that of I2CDML, and with nothing learned that of NBNN.
    distances = LearnedDistance(), replace(component.distance, weights=None), component.distance
    predictions = [model.classes_[each.compute(matches).argmin(axis=1)] for each in distances]
    return [compute_accuracy(labels[test], each) for each in predictions]


def measure_safety(seeds=(100, 101, 102)):
    """Compare the defaults with NBNN on hard cases, as means over development splits."""
    rows = []
    for case, bags, labels, class_sizes in generate_hard_cases():
        bags = np.fromiter(bags, object)
        accuracies = [evaluate_learners(bags, labels, class_sizes, seed) for seed in seeds]
        rows.append({"case": case} | dict(zip(LEARNERS, np.mean(accuracies, axis=0))))
    return {"rows": rows}
