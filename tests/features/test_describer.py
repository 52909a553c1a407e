import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.pipeline import make_pipeline

from i2cdml import NBNN, Bag, DenseSIFT, Describer, RichSIFT
from i2cdml.features.image_io import InvalidImageError, load_image

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 24, 32, 3), np.uint8)
LABELS = list("aaabbb")


@pytest.fixture
def paths(tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(len(IMAGES))]
    for path, pixels in zip(paths, IMAGES):
        Image.fromarray(pixels).save(path)
    return paths


@pytest.mark.parametrize("describer", [DenseSIFT(), RichSIFT(step=48)])
def test_bag_has_name_and_content_hash(paths, describer):
    bag = describer.transform(paths[:1])[0]
    assert (bag.name, bag.content_hash) == (paths[0], load_image(IMAGES[0]).content_hash)


def test_large_input_is_described_lazily(monkeypatch):
    monkeypatch.setattr(Describer, "batch_size", 4)
    lazy, eager = DenseSIFT().transform(IMAGES), DenseSIFT().fit_transform(IMAGES)
    assert not isinstance(lazy, list)
    pairs = zip([*lazy, lazy[-1], *lazy[1:3]], [*eager, eager[-1], *eager[1:3]], strict=True)
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual.descriptors, expected.descriptors)


def test_lazy_sample_is_described_once(monkeypatch):
    monkeypatch.setattr(Describer, "batch_size", 4)
    calls, describe = [], DenseSIFT.describe
    monkeypatch.setattr(DenseSIFT, "describe", lambda *args: calls.append(1) or describe(*args))
    lazy = DenseSIFT().transform(IMAGES)
    sample, bags = lazy[::3], list(lazy)
    assert sample == bags[::3] and len(calls) == len(IMAGES)


@pytest.mark.parametrize("batch_size", [2, 512])
def test_transform_names_all_invalid_files(paths, monkeypatch, batch_size):
    monkeypatch.setattr(Describer, "batch_size", batch_size)
    for index in 1, 5:
        open(paths[index], "w").close()
    with pytest.raises(InvalidImageError, match="(?s)2 images.*1.png.*5.png"):
        list(DenseSIFT().transform(paths))


def test_try_transform_isolates_errors_and_opens_each_file_once(paths, monkeypatch):
    class LimitedSIFT(DenseSIFT):
        def describe(self, image):
            if image == paths[2]:
                raise MemoryError
            return super().describe(image)

    opened_paths, open_image = [], Image.open

    def record_open(file, **options):
        opened_paths.append(file.name)
        return open_image(file, **options)

    monkeypatch.setattr(Image, "open", record_open)
    results = LimitedSIFT().try_transform([*paths[:4], "absent.png"])
    assert [isinstance(result, Bag) for result in results] == [True, True, False, True, False]
    assert "2.png" in str(results[2]) and "memory" in str(results[2])
    assert sorted(opened_paths) == [paths[0], paths[1], paths[3]]


@pytest.mark.parametrize(
    "X", [IMAGES[0], IMAGES[0, ..., 0], "a.png", Image.new("L", (9, 9)), pd.DataFrame([["a", "b"]])]
)
def test_input_that_is_not_a_list_of_images_is_refused(X):
    with pytest.raises(ValueError, match="must be a list of images"):
        DenseSIFT().transform(X)


@pytest.mark.parametrize("wrap", [np.array, pd.Series, pd.DataFrame])
def test_pipeline_accepts_pandas_set_output_and_passthrough(paths, wrap):
    model = make_pipeline("passthrough", DenseSIFT(), "passthrough", NBNN())
    model.set_output(transform="pandas").fit(wrap(paths), LABELS)
    assert model.predict(wrap(paths)[::-1]).tolist() == LABELS[::-1]


@pytest.mark.parametrize(
    ("describer_type", "name", "value"),
    [
        (DenseSIFT, "patch_size", 10),
        (DenseSIFT, "step", 0),
        (DenseSIFT, "max_side", 8),
        (DenseSIFT, "blur", np.inf),
        (DenseSIFT, "contrast_floor", np.nan),
        (RichSIFT, "plain", (20,)),
        (RichSIFT, "step", 1),
    ],
)
@pytest.mark.parametrize("method", ["describe", "count"])
def test_invalid_parameter_is_named(describer_type, name, value, method):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        getattr(describer_type(**{name: value}), method)(IMAGES[0])


def test_subclass_needs_no_constraints_and_may_return_an_array():
    class Rows(Describer):
        def __init__(self, step=2):
            self.step = step

        def describe(self, image):
            return image[:: self.step, :, 0]

    bag = Rows().fit_transform(IMAGES)[0]
    np.testing.assert_array_equal(bag.descriptors, IMAGES[0, ::2, :, 0])
