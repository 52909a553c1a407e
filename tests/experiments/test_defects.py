from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from i2cdml import PatchSIFT, make_method
from i2cdml.baselines.anomaly_dino import AnomalyDINO
from i2cdml.beyond.encoding import normalize_rows
from i2cdml.beyond.patches import PatchBag
from i2cdml.datasets.anomaly import load_anomaly_dataset
from i2cdml.experiments import defects
from i2cdml.experiments.records import RecordSpec, read_records
from i2cdml_book.notebook import DATA_DIRECTORY
from i2cdml_book.synthetic_defects import draw_parts


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Synthetic cloth in MVTec's layout: 24 training, 4 normal test and 3 defective images."""
    root = tmp_path_factory.mktemp("anomaly") / "cloth"
    for index, part in enumerate(draw_parts(28, 3, seed=100)):
        files = {f"{'train' if index < 24 else 'test'}/{part.kind}/{index}.png": part.image}
        if part.mask.any():
            files[f"ground_truth/{part.kind}/{index}_mask.png"] = part.mask
        for name, pixels in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name)
    return root


def test_draws_are_nested_and_disjoint_with_one_test_set(directory):
    dataset = load_anomaly_dataset(directory)
    splits = [defects.draw_split(dataset, 8, seed) for seed in range(3)]
    assert len({path for train, _ in splits for path in train.images}) == 24
    assert len({test.fingerprint for _, test in splits}) == 1 and not splits[0][1].is_train.any()
    assert set(defects.draw_split(dataset, 4, 2)[0].images) < set(splits[2][0].images)


def test_study_describes_each_image_once_and_resumes(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(defects, "CONFIGS", [("one-class-sift", "", size) for size in (1, 2)])
    calls, describe_tile = [], PatchSIFT.describe_tile
    monkeypatch.setattr(PatchSIFT, "describe_tile", lambda *a: calls.append(1) or describe_tile(*a))
    for _ in range(2):
        summary = defects.reproduce_study([str(directory)], tmp_path, split_count=1, cache=False)
    assert len(calls) == 2 * 2 + 7 and len(summary) == 2

    train, test = defects.draw_split(load_anomaly_dataset(directory), 2, seed=0)
    scores = -make_method("one-class-sift").fit(train.images).score_samples(test.images)
    normal, defective = scores[test.is_normal], scores[~test.is_normal]
    record = read_records(tmp_path / "defects.csv").iloc[-1]
    expected = [np.mean(each) for each in (defective[:, None] > normal, normal > 1, defective > 1)]
    actual = [record.auroc, record.false_alarms, record.caught]
    assert actual == pytest.approx(100 * np.array(expected), abs=0.01)
    assert record.pixel_auroc > 90


def test_anomaly_dino_matches_floating_point_search():
    query, *copies = normalize_rows(np.random.default_rng(0).normal(1, 1, (5, 300, 48)))
    bag = PatchBag(copies[0], describe_rotated=lambda angle: PatchBag(copies[round(angle / 90)]))
    (finding,) = AnomalyDINO(rotations=4).fit([bag]).findings([PatchBag(query)])
    distances = cdist(query, np.vstack(copies), "cosine").min(axis=1)
    assert finding.strangeness == pytest.approx(np.sort(distances)[-3:].mean(), rel=0.01)


def test_released_records_open():
    records = read_records(Path(__file__).parents[1] / "fixtures" / "format1-tiles-defects.csv")
    assert records.auroc[0] == 91.33 and records.settings[0]["step"] == 10


def test_committed_records_are_complete_and_have_current_settings():
    records = read_records(DATA_DIRECTORY / "results" / "defects.csv")
    counts = records.groupby(["method", "variant", "shots"]).size().to_dict()
    assert counts == dict.fromkeys(defects.CONFIGS, 6 * defects.DRAW_COUNT)
    for record in records.to_dict("records"):
        pipeline = defects.make_detector(record["method"], record["variant"])
        assert RecordSpec({}, record["fingerprint"], pipeline).is_current(record)
