import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import problems
import pytest
from sklearn.pipeline import make_pipeline

from i2cdml import NBNN, Dataset, evaluate, load_dataset
from i2cdml.experiments import jobs, read_records, reproduce_study, studies
from i2cdml.experiments.records import RecordSpec, complete_records
from i2cdml.experiments.studies import Experiment, MethodConfig
from i2cdml.experiments.trials import plan_trials, run_trials

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "data/results"
README = (ROOT / "README.md").read_text("utf-8")


@pytest.fixture
def run_study(photo_directory, tmp_path, monkeypatch):
    """Run an experiment on the photos as the study "test", into `tmp_path/photos-test.csv`."""

    def run(experiment):
        monkeypatch.setitem(studies.STUDIES, "test", {"photos": experiment})
        return reproduce_study([str(photo_directory)], "test", tmp_path, cache=False)

    return run


def test_an_interrupted_study_resumes(run_study, tmp_path, monkeypatch):
    job_indices, run = [], jobs.Job.run

    def interrupt_second_job(job, store):
        job_indices.append(job.index)
        if len(job_indices) == 2:
            raise KeyboardInterrupt
        return run(job, store)

    monkeypatch.setattr(jobs.Job, "run", interrupt_second_job)
    configs = [MethodConfig("nbnn", {"grids": grids}) for grids in [(1,), (2,), (1, 2)]]
    experiment, path = Experiment(configs, (0, 1)), tmp_path / "photos-test.csv"
    with pytest.raises(KeyboardInterrupt):
        run_study(experiment)
    (saved,) = read_records(path).to_dict("records")
    records = run_study(experiment)
    assert records.to_dict("records")[0] == saved
    assert (len(job_indices), len(read_records(path))) == (6, 6)
    assert run_study(experiment).equals(records)
    assert len(job_indices) == 6


def test_new_records_join_a_file_of_an_earlier_release(run_study, tmp_path):
    path = shutil.copy(ROOT / "tests/fixtures/format1.csv", tmp_path / "photos-test.csv")
    old = read_records(path).to_dict("records")
    new = run_study(Experiment([MethodConfig("nbnn")], (0,))).to_dict("records")
    assert read_records(path).to_dict("records") == old + new


def test_pooled_episodes_equal_those_of_evaluate(run_study, photo_directory, tmp_path):
    run_study(Experiment([MethodConfig("nbnn", {"step": 64})], (0,), ways=2, episode_count=6))
    record = read_records(tmp_path / "photos-test.csv").iloc[0]
    expected = evaluate(photo_directory, "nbnn", step=64, ways=2, splits=6).accuracy
    assert record.per_episode == pytest.approx(expected.tolist(), abs=0.01)
    assert record.accuracy == pytest.approx(expected.mean()) and expected.nunique() > 1


class NBNNWithNewParameter(NBNN):
    def __init__(self, grids=(1,), exact=False, added=None):
        super().__init__(grids, exact)
        self.added = added


@pytest.mark.parametrize(
    ("fingerprint", "estimator", "is_current"),
    [
        ("images", NBNN(), True),
        ("images", NBNNWithNewParameter(), True),
        ("images", NBNNWithNewParameter(added=1), False),
        ("images", NBNN(exact=True), False),
        ("other images", NBNN(), False),
    ],
)
def test_only_outdated_records_are_replaced(tmp_path, fingerprint, estimator, is_current):
    def complete(fingerprint, estimator, results):
        spec = RecordSpec({"method": "=name", "seed": 0}, fingerprint, make_pipeline(estimator))
        complete_records({spec: tmp_path / "new/records.csv"}, lambda _: [(spec, results)])

    complete("images", NBNN(), {"auroc": 1.5})
    complete(fingerprint, estimator, {"auroc": 3.0})
    expected = [1.5] if is_current else [3.0]
    np.testing.assert_array_equal(read_records(tmp_path / "new/records.csv").auroc, expected)


def test_a_file_of_another_study_is_refused_and_kept(tmp_path):
    path, content = tmp_path / "records.csv", "format,method,auroc\n1,other,50\n"
    path.write_text(content)
    data = Dataset.of(*problems.make_bags())
    (trial,) = plan_trials(data, Experiment([MethodConfig("mine", estimator=NBNN())], (0,)))
    with pytest.raises(ValueError, match="another study's records"):
        complete_records({trial.spec: path}, None)
    assert path.read_text() == content


def test_a_split_list_selects_the_same_files_from_a_larger_copy(photo_directory, tmp_path):
    def get_fingerprint():
        data = replace(load_dataset(photo_directory), published=True)
        (trial,) = plan_trials(data, Experiment([MethodConfig("nbnn")], (2,)), tmp_path)
        return trial.spec.fingerprint

    expected = get_fingerprint()
    shutil.copy(photo_directory / "b/0.png", photo_directory / "a/00.png")
    assert get_fingerprint() == expected
    (photo_directory / "c/1.png").unlink()
    with pytest.raises(ValueError, match="missing.*1.png"):
        get_fingerprint()


def test_format_1_records_open():
    record = read_records(ROOT / "tests/fixtures/format1.csv").iloc[0]
    assert (record.dataset, record.grids, record.variant, record.seed) == ("corel10", "1", "", 0)
    assert record.accuracy == pytest.approx(sum(record.per_class.values()) / 10)
    assert len(record.predictions) == sum(record.test_counts) == 500


@pytest.mark.slow
@pytest.mark.parametrize("name", studies.DATASETS)
def test_committed_records_are_current(real, name):
    data = real(name)
    for study in [None, *(study for study, each in studies.STUDIES.items() if name in each)]:
        path = RESULTS / studies.get_file_name(name, study)
        trials = plan_trials(data, studies.get_experiment(name, study), ROOT / "data/splits")
        paths = {trial.spec: path for trial in trials}
        records = complete_records(paths, lambda specs: pytest.fail(f"Outdated: {specs[0]}"))
        assert len(records) == len(read_records(path)), study


@pytest.mark.slow
def test_a_real_experiment_gives_its_committed_record(real):
    experiment = Experiment(studies.make_grid_sweep((4,)), (0,))
    trials = plan_trials(real("corel10"), experiment, ROOT / "data/splits")
    stored = read_records(RESULTS / "corel10.csv").query("seed == 0 and grids == '4'")
    fresh = {record["method"]: record["accuracy"] for _, record in run_trials(trials, cache=False)}
    assert fresh == pytest.approx(dict(zip(stored.method, stored.accuracy)), abs=0.5)


def test_the_readme_repeats_the_records_of_later_methods():
    rows = re.findall(r"^\| `([a-z-]+)` \|.*?((?: \| [\d.]+){3}) \|$", README, re.M)
    assert [method for method, _ in rows] == [*studies.RICH, *studies.DEEP]
    for method, cells in rows:
        study = "deep" if method in studies.DEEP else "beyond"
        for name, cell in zip(["scene15", "corel10", "caltech101"], cells.split("|")[1:]):
            records = read_records(RESULTS / f"{name}-{study}.csv").query("method == @method")
            assert float(cell) == pytest.approx(records.accuracy.mean(), abs=0.0501)


def test_the_readme_repeats_the_records():
    rows = re.findall(r"^\| `(\w+)`, grids ([\d,]+) \|(.*)\|$", README, re.M)
    assert len(rows) >= 4
    for name, grids, cells in rows:
        records = read_records(RESULTS / f"{name}.csv").query(f"grids == '{grids}'")
        means = records.groupby(records.method.str.replace("+spm", "")).accuracy.mean()
        printed = [float(cell.split()[0]) for cell in cells.split("|")]
        assert printed == pytest.approx(means[list(studies.LEARNERS)].tolist(), abs=0.0501)


@pytest.mark.parametrize("study", ["beyond", "deep", "few", "few-deep"])
def test_each_baseline_optimum_is_interior_or_on_a_plateau(study):
    names = studies.get_dataset_names(study)
    records = pd.concat(read_records(RESULTS / studies.get_file_name(n, study)) for n in names)
    baselines = records[~records.method.str.startswith("best")]
    assert len(baselines) >= 15
    for record in baselines.itertuples():
        scores = np.array(record.solver[0]["tried"])[:, 1]
        for edge, inner in (scores[:2], scores[:-3:-1]):
            assert edge < scores.max() or edge - inner <= 0.02 * abs(edge), record.method


def test_accuracy_has_converged_at_the_default_max_steps():
    records = read_records(RESULTS / "scene15-choices.csv").query("method == 'i2cdml'")
    accuracy = records.set_index("variant").accuracy
    assert accuracy["up to 100 steps"] - accuracy["default"] < 0.5
