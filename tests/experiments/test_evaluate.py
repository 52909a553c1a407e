import os
from collections import Counter

import numpy as np
import problems
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from sklearn.base import clone
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from i2cdml import (
    I2CDML,
    NBNN,
    Bag,
    Dataset,
    DenseSIFT,
    Describer,
    MultiView,
    evaluate,
    load_dataset,
    make_method,
)
from i2cdml._utils.files import get_cache_directory
from i2cdml.baselines.embeddings import NearestCentroid
from i2cdml.classifiers.intervals import compute_mean_interval
from i2cdml.experiments import cache, jobs
from i2cdml.experiments.records import expand_test_counts
from i2cdml.experiments.trials import draw_episode
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.methods import DEEP, METHODS
from i2cdml.search.matching import ClassNeighborSearch


def drop_timings(records):
    return records.drop(columns=records.filter(like="_seconds")).to_dict("records")


def count_calls(monkeypatch, owner, name):
    """Return a list that receives the arguments of every call of `owner.name`."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@settings(max_examples=6)
@given(
    seed=st.integers(0, 999),
    class_sizes=st.lists(st.integers(2, 8), min_size=2, max_size=3),
    absent_class=st.integers(0, 2),
    grids=st.sampled_from([(1,), (2,), (1, 2)]),
    metric=st.sampled_from(["full", "diagonal", "shared", "euclidean"]),
    validate=st.booleans(),
)
def test_evaluate_equals_the_estimator(seed, class_sizes, absent_class, grids, metric, validate):
    class_sizes.insert(absent_class, 0)
    bags, labels = problems.make_bags(seed, len(class_sizes), per_class=8)
    data = Dataset.of(bags, labels)
    data = data.take(problems.select_per_class(data.target, class_sizes))
    params = {"metric": metric, "validate": validate, "max_steps": 4}
    estimators = {
        "nbnn": NBNN(grids),
        "metrics": I2CDML(grids, **params),
        "weights": I2CDML(grids, weights=True, **params),
        "generator": I2CDML(grids, random_state=np.random.RandomState(seed), **params),
        "init": I2CDML(grids, max_steps=0, init=np.diag([9.0, 1.0, 1.0, 0.1])),
        "multiview": MultiView(),
        "baseline": NearestCentroid(),
    }
    records = evaluate(data, estimators, folds=2, seed=seed, cache=False)
    assert records.method.tolist() == list(estimators)
    for record in records.itertuples():
        pairs = []
        for train, test in data.folds(2, seed):
            model = clone(estimators[record.method]).fit(train.images, train.target)
            pairs += zip(test.target, model.predict(test.images))
        y_true, y_pred = zip(*sorted(pairs, key=lambda pair: pair[0]))
        assert record.predictions == list(y_pred)
        assert expand_test_counts(record.test_counts).tolist() == list(y_true)
        expected = 100 * balanced_accuracy_score(y_true, y_pred)
        assert record.accuracy == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_evaluate_equals_every_named_method(demo):
    data = demo.some_classes(3).take(np.arange(10, 120))
    train, test = data.split(8, 8, seed=3)
    names = [name for name, method in METHODS.items() if method.describer != DEEP]
    for record in evaluate(data, names, train=8, test=8, seed=3).itertuples():
        expected = make_method(record.method).fit(train.images, train.target).predict(test.images)
        assert record.predictions == expected.tolist()


def test_a_subset_without_the_first_class_is_scored_correctly():
    rng = np.random.default_rng(0)
    bags = [rng.normal(10 * (index % 3), 1, (20, 4)) for index in range(18)]
    data = Dataset.of(bags, list("abc") * 6)
    record = evaluate(data.take(data.target != 0), NBNN(), folds=3).iloc[0]
    assert (record.accuracy, record.per_class) == (100, {"b": 100, "c": 100})


def test_methods_share_matches_within_and_across_calls(photo_directory, monkeypatch):
    data = load_dataset(photo_directory)
    assert len(set(data.groups)) == 18  # the search for duplicates must not be counted
    calls = count_calls(monkeypatch, ClassNeighborSearch, "match")
    evaluate(data, ["nbnn", "i2cdml", "i2cdml+weight"], cache=False, max_steps=1, step=32)
    assert len(calls) == 2 and not list(get_cache_directory().iterdir())
    evaluate(data, "i2cdml", max_steps=1, step=32)
    evaluate(data, "i2cdml-diagonal", max_steps=1, step=32)
    assert len(calls) == 4


def test_splits_and_grids_share_bags_and_banks(photo_directory, monkeypatch):
    data = load_dataset(photo_directory)
    assert len(set(data.groups)) == 18
    described = count_calls(monkeypatch, DenseSIFT, "describe")
    banks = count_calls(monkeypatch, MemoryBank, "add")
    evaluate(data, "nbnn", grids=(1, 2, 4), splits=3, cache=False)
    assert (len(described), len(banks)) == (18, 3)


def test_bags_beyond_the_memory_budget_give_the_same_records(photo_directory, monkeypatch):
    expected = evaluate(photo_directory, "nbnn", splits=2, step=32, cache=False)
    monkeypatch.setattr(cache, "get_available_memory", lambda: 0)
    described = count_calls(monkeypatch, DenseSIFT, "describe_all")
    assert drop_timings(evaluate(photo_directory, "nbnn", splits=2, step=32)) == drop_timings(
        expected
    )
    assert sum(len(images) for sift, images in described if sift.step == 32) == 18


def test_the_cache_is_used_and_never_stale(photo_directory, monkeypatch):
    calls = count_calls(monkeypatch, jobs.Job, "_run_components")
    assert evaluate(photo_directory, "nbnn").equals(evaluate(photo_directory, "nbnn"))
    assert len(calls) == 1
    evaluate(photo_directory, "nbnn", blur=1.0)
    path = load_dataset(photo_directory).images[0]
    stat = os.stat(path)
    Image.open(path).rotate(90).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    cached, fresh = (evaluate(photo_directory, "nbnn", cache=enabled) for enabled in (True, False))
    assert drop_timings(cached) == drop_timings(fresh)
    assert len(calls) == 4


def test_arrays_with_equal_text_do_not_share_a_cache_entry(photo_directory, monkeypatch):
    first, second = np.eye(128), np.eye(128)
    second[50, 50] = 2
    assert repr(first) == repr(second)
    calls = count_calls(monkeypatch, jobs.Job, "_run_classifier")
    pipelines = [make_pipeline(DenseSIFT(step=64), I2CDML(init=m)) for m in (first, second)]
    records = [evaluate(photo_directory, pipeline, max_steps=0).iloc[0] for pipeline in pipelines]
    assert len(calls) == 2 and records[0].settings["init"] != records[1].settings["init"]


def test_a_truncated_cache_entry_is_computed_again(photo_directory):
    expected = evaluate(photo_directory, "nbnn")
    for path in get_cache_directory().rglob("output.pkl"):
        path.write_bytes(path.read_bytes()[:50])
    assert drop_timings(evaluate(photo_directory, "nbnn")) == drop_timings(expected)


def test_the_cache_is_bounded(photo_directory, monkeypatch):
    monkeypatch.setenv("I2CDML_CACHE_GB", "0.0002")
    evaluate(photo_directory, "nbnn")
    sizes = [path.stat().st_size for path in get_cache_directory().glob("features/**/output.pkl")]
    assert 0 < sum(sizes) <= 200_000


def test_results_are_pruned_as_they_are_written(monkeypatch):
    monkeypatch.setenv("I2CDML_CACHE_GB", "0.001")
    store = cache.DiskCache("results")
    for key in range(9):
        store.call_many([key], lambda _: [np.zeros(50_000)], enabled=True)
    assert 1 <= len(list(get_cache_directory().rglob("output.pkl"))) <= 2


@pytest.mark.slow
def test_a_single_dask_worker_runs_every_job(photo_directory):
    distributed = pytest.importorskip("distributed")
    arguments = {"methods": "nbnn", "grids": (1, 2), "splits": 2, "step": 32, "cache": False}
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, **options) as cluster:
        remote = evaluate(photo_directory, scheduler=cluster.scheduler_address, **arguments)
        assert cluster.scheduler.n_tasks == 4
    assert drop_timings(remote) == drop_timings(evaluate(photo_directory, **arguments))


class RowDescriber(Describer):
    def describe(self, image):
        return Bag(np.asarray(Image.open(image))[::8, ::8, 0])


class ConstantSIFT(DenseSIFT):
    def describe(self, image):
        return Bag(np.zeros((3, 128)))


class FarthestClass(NBNN):
    def predict(self, X):
        return self.distances(X).argmax(axis=1)


def test_custom_steps_get_their_own_results(photo_directory):
    train, test = load_dataset(photo_directory).split()
    truncate = FunctionTransformer(lambda bags: [bag.descriptors[:, :64] for bag in bags])
    pipelines = [make_pipeline(kind(), NBNN()) for kind in (DenseSIFT, ConstantSIFT, RowDescriber)]
    pipelines += [
        make_pipeline(DenseSIFT(), FarthestClass()),
        make_pipeline(DenseSIFT(), truncate, NBNN()),
        Pipeline([("a", "passthrough"), ("b", DenseSIFT()), ("c", None), ("d", NBNN())]),
    ]
    records = evaluate(photo_directory, ["nbnn", *pipelines])
    expected = [p.fit(train.images, train.target).predict(test.images).tolist() for p in pipelines]
    assert records.predictions.tolist() == [expected[0], *expected]
    assert records.method[3] == "RowDescriber + NBNN"
    assert expected[0] not in (expected[1], expected[3])


class RejectingNBNN(NBNN):
    def predict(self, X):
        return np.full(len(X), -1)


def test_a_prediction_outside_the_classes_is_refused():
    with pytest.raises(ValueError, match="predicted -1"):
        evaluate(Dataset.of(*problems.make_bags()), RejectingNBNN())


def test_a_sweep_runs_its_baseline_once():
    data = Dataset.of(*problems.make_bags(per_class=12))
    train, test = data.split()
    sweep = {str(margin): {"margin": margin, "validate": False} for margin in (0.1, 1.0)}
    records = evaluate(data, [NBNN(), I2CDML()], sweep, grids=(2,))
    assert records.method.tolist() == ["NBNN", "I2CDML", "I2CDML"]
    assert records.variant.tolist() == ["", "0.1", "1.0"]
    assert records.has_learned.tolist() == [None, True, True]
    model = I2CDML((2,), **sweep["1.0"]).fit(train.images, train.target)
    assert records.predictions[2] == model.predict(test.images).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"margn": 1}, "no setting 'margn'"),
        ({"grids": (0,)}, "`grids` must be"),
        ({"splits": 0}, "`splits` must be"),
        ({"train": 0}, "`train` must be"),
        ({"ways": 1}, "`ways` must be"),
        ({"ways": 4}, "at most the 3 classes"),
        ({"ways": 2, "train": 5}, "has 5 distinct images"),
        ({"ways": 2, "folds": 2}, "cannot be combined"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(Dataset.of(*problems.make_bags()), NBNN(), **arguments)


def test_episodes_equal_the_estimator():
    data = Dataset.of(*problems.make_bags(classes=6, per_class=4))
    records = evaluate(data, {"plain": NBNN(), "learned": I2CDML()}, ways=3, splits=5, seed=2)
    assert records.seed.tolist() == np.repeat(range(2, 7), 2).tolist()
    assert records.has_learned.tolist() == [None, False] * 5
    for record in records.itertuples():
        episode = draw_episode(data, 3, 1, 3, record.seed)
        model = NBNN().fit(episode.train.images, episode.train.target)
        assert record.predictions == model.predict(episode.test.images).tolist()
        assert sorted(record.test_counts) == [0, 0, 0, 3, 3, 3]


def test_episodes_draw_classes_uniformly_and_never_leak_a_duplicate():
    bags, labels = problems.make_bags(classes=4, per_class=3)
    data, class_counts = Dataset.of(bags * 2, [*labels, *labels]), Counter()
    for seed in range(200):
        episode = draw_episode(data, 2, 2, 1, seed)
        assert len({*episode.train.digests, *episode.test.digests}) == 6
        assert episode.train.target.tolist() == np.repeat(episode.test.target, 2).tolist()
        class_counts.update(episode.test.target)
    assert stats.chisquare([class_counts[label] for label in range(4)]).pvalue > 0.01


def test_episodes_describe_each_image_once(photo_directory, monkeypatch):
    calls = count_calls(monkeypatch, RowDescriber, "describe")
    methods = [make_pipeline(RowDescriber(), kind()) for kind in (NBNN, NearestCentroid)]
    evaluate(photo_directory, methods, ways=2, splits=20)
    assert sorted(image for _, image in calls) == sorted(load_dataset(photo_directory).images)


def test_mean_interval_equals_scipy():
    values = np.random.default_rng(0).normal(60, 10, 7)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert compute_mean_interval(values) == pytest.approx(list(expected), abs=0.006)
    assert compute_mean_interval([60]) is None
