"""The commands with an anomaly detector."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score

from i2cdml import explain, load_model
from i2cdml.classifiers.intervals import compute_detection_intervals
from i2cdml.defect_maps import HEATMAP_LIMIT, DefectMap

SIFT = "--set rotations=1 --method one-class-sift"


def test_predict_and_score_agree_with_estimator(run_cli, run_json, parts):
    rows = list(csv.DictReader(io.StringIO(run_cli("predict model parts/test")[1])))
    assert list(rows[0]) == ["path", "strangeness", "familiar"]
    expected = -load_model("model").score_samples([row["path"] for row in rows])
    np.testing.assert_allclose([float(row["strangeness"]) for row in rows], expected, atol=1e-4)
    is_defective = np.array(["good" not in row["path"] for row in rows])
    result = run_json("score model parts -o matrix.png")
    assert result["images"] == 6 and Path("matrix.png").exists()
    assert result["auroc"] == pytest.approx(100 * roc_auc_score(is_defective, expected), abs=0.01)
    assert result["caught"] == pytest.approx(100 * np.mean(expected[is_defective] > 1), abs=0.01)
    assert result["false_alarms"] == pytest.approx(
        100 * np.mean(expected[~is_defective] > 1), abs=0.01
    )
    assert "AUROC: 100.0 %, 95% interval: " in run_cli("score model parts")[1]


@pytest.mark.parametrize("name", ["normal", "OK"])
def test_score_accepts_normal_names_and_ignores_masks(run_json, parts, name):
    Path("parts/test/good").rename(f"parts/test/{name}")
    Path("parts/ground_truth").rename("parts/test/ground_truth")
    result = run_json("score model parts/test")
    assert result["alarms"].keys() == {name, "dent", "scratch", "spot"} and result["images"] == 6
    assert result["false_alarms"] == result["alarms"][name]


@pytest.mark.slow
def test_evaluate_on_mvtec_layout(run_json, parts):
    result, expected = run_json(f"evaluate parts {SIFT} --train 8"), run_json("score model parts")
    assert all(result[key] == expected[key] for key in ("auroc", "caught", "intervals"))
    assert result["pixel_auroc"] > 80


def test_maps_have_image_size_and_one_scale(run_cli, run_json, parts):
    Image.open("parts/test/spot/120.png").resize((300, 280)).save("parts/test/spot/large.png")
    rows, model = run_json("predict model parts/test --maps maps"), load_model("model")
    assert len(list(Path("maps").iterdir())) == 2 * len(rows) == 14
    for row in rows:
        heatmap, mask = (
            Image.open(f"maps/{Path(row['path']).stem}.{k}.png") for k in ("heatmap", "mask")
        )
        assert heatmap.size == mask.size == Image.open(row["path"]).size
        assert np.any(mask) != row["familiar"]
        expected = explain(model, row["path"]).compute_heatmap().clip(0, HEATMAP_LIMIT)
        np.testing.assert_allclose(np.asarray(heatmap) / 255 * HEATMAP_LIMIT, expected, atol=0.02)
    assert run_cli("predict model parts/test/spot --maps maps")[0] == 0


def test_maps_replace_neither_each_other_nor_foreign_files(run_cli, parts):
    shutil.copy("parts/test/spot/120.png", "parts/test/dent/120.png")
    run_cli("predict model parts/test/spot parts/test/dent --maps maps")
    assert {path.parent.name for path in Path("maps").rglob("120.mask.png")} == {"spot", "dent"}
    shutil.copy("parts/test/spot/120.png", "maps/120.mask.png")
    assert run_cli("predict model parts/test/spot --maps maps")[0] == 1
    assert Path("maps/120.mask.png").read_bytes() == Path("parts/test/spot/120.png").read_bytes()


def test_map_that_exhausts_memory_costs_only_itself(run_cli, parts, monkeypatch):
    compute_mask = DefectMap.compute_mask

    def compute_mask_or_fail(self):
        if "spot" in self.bag.name:
            raise MemoryError
        return compute_mask(self)

    monkeypatch.setattr(DefectMap, "compute_mask", compute_mask_or_fail)
    status, stdout, stderr = run_cli("predict model parts/test/spot parts/test/dent --maps maps")
    assert (status, len(stdout.splitlines())) == (1, 3) and "120.png is too large" in stderr
    assert len(list(Path("maps").iterdir())) == 2


@pytest.mark.slow
def test_calibrate_prints_operating_point_that_score_confirms(run_cli, run_json, parts):
    status, _, stderr = run_cli(f"fit parts -o model {SIFT} --calibrate parts/test")
    chosen = next(line for line in stderr.splitlines() if line.endswith("chosen"))
    result = run_json("score model parts/test")
    assert status == 0 and "Recall, %" in stderr
    assert chosen.split()[1:3] == [f"{result[key]:.1f}" for key in ("caught", "false_alarms")]
    assert "discard the calibrated" in run_cli("update model parts/test/good -o model")[2]


def test_fit_names_outlier(run_cli, parts):
    pixels = np.array(Image.open("parts/test/good/80.png"))
    pixels[60:130, 60:130] = 20
    Image.fromarray(pixels).save("parts/train/good/wrong.png")
    stderr = run_cli(f"fit parts/train/good -o model {SIFT} --set false_alarms=0.001")[2]
    assert "wrong.png is an outlier" in stderr and "8 normal images of 8 distinct parts" in stderr
    assert "false-positive rate of about 11%" in stderr


@pytest.mark.slow
def test_explain_and_inspect_name_training_files(run_cli, parts):
    status, stdout, _ = run_cli("explain model parts/test/spot/120.png -o why.png")
    assert status == 0 and "good/" in stdout.splitlines()[1] and np.std(Image.open("why.png")) > 0
    suspects = json.loads(run_cli("inspect model --json")[1])["suspects"]
    expected = np.sort(load_model("model")[-1].left_out_strangeness_)[::-1]
    np.testing.assert_allclose(
        [suspect["strangeness"] for suspect in suspects], expected, atol=1e-4
    )
    assert "8 normal images" in run_cli("inspect model")[1]


def test_detection_intervals_cover_true_values():
    rng, is_defective = np.random.default_rng(100), np.arange(40) >= 25
    true_auroc, is_covered = 100 * stats.norm.cdf(1.5 / np.sqrt(2)), []
    for _ in range(300):
        scores = rng.normal(1.5 * is_defective)
        auroc = 100 * np.mean(scores[is_defective, None] > scores[~is_defective])
        metrics = {"auroc": auroc, "false_alarms": 0, "caught": 80}
        intervals = compute_detection_intervals(metrics, is_defective, np.arange(40))
        is_covered.append(intervals["auroc"][0] <= true_auroc <= intervals["auroc"][1])
    assert np.mean(is_covered) == pytest.approx(0.955, abs=0.03)
    for key, counts in {"false_alarms": (0, 25), "caught": (12, 15)}.items():
        expected = stats.binomtest(*counts).proportion_ci(method="wilson")
        assert intervals[key] == pytest.approx(100 * np.array(expected), abs=0.02)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit parts/train/good -o out --method nbnn", "--method one-class-deep"),
        (f"fit parts/test -o out {SIFT}", "all would be learned as normal"),
        ("update model parts/test -o out", "all would be learned as normal"),
        (f"fit missing -o out {SIFT}", "missing is not a directory"),
        (f"fit parts -o out {SIFT} --set false_alarms=5", "`false_alarms` must be"),
        (f"fit parts -o out {SIFT} --calibrate parts/ground_truth", "good, normal or ok"),
        (f"evaluate parts {SIFT} --ways 2", "--ways does not apply to a one-class model"),
        (f"evaluate parts {SIFT},nbnn", "mixes classifiers and detectors"),
        ("score model parts/ground_truth", "good, normal or ok"),
        ("explain model parts/test/spot/120.png -o out.png --against good", "no other class"),
    ],
)
def test_invalid_input_is_refused_with_cause(run_cli, parts, command, message):
    status, _, stderr = run_cli(command)
    assert status == 1 and message in stderr and not list(parts.glob("out*"))
