import numpy as np
import problems
import pytest
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.preprocessing import normalize

from i2cdml import Bag, paper
from i2cdml.baselines.embeddings import NearestCentroid
from i2cdml.baselines.variants import ImageToImage, QuantizedNBNN

BAGS, LABELS = problems.make_bags(per_class=16)
TRAIN, TEST, Y_TRAIN = BAGS[:12], BAGS[12:], LABELS[:12]


def test_image_to_image_equals_a_loop():
    distances = [
        [cdist(a.descriptors, b.descriptors, "sqeuclidean").min(axis=1).sum() for b in TRAIN]
        for a in TEST
    ]
    predicted = ImageToImage().fit(TRAIN, Y_TRAIN + 5).predict(TEST)
    assert predicted.tolist() == (Y_TRAIN[np.argmin(distances, axis=1)] + 5).tolist()


def test_quantized_nbnn_is_nbnn_on_quantized_bags():
    model = QuantizedNBNN(words=30).fit(TRAIN, Y_TRAIN)
    words = model.codebook_
    quantized = [Bag(words[cdist(b.descriptors, words).argmin(axis=1)], b.positions) for b in BAGS]
    expected = [paper.distances(bag, quantized[:12], Y_TRAIN).argmin() for bag in quantized[12:]]
    assert model.predict(TEST).tolist() == expected


@pytest.mark.parametrize("kind", ["cells", "global descriptor"])
def test_nearest_centroid_equals_scikit_learn(kind):
    rng = np.random.default_rng(0)
    descriptors = rng.normal(LABELS[:, None, None], 2, (len(LABELS), 4, 3))
    positions = np.array([[0.1, 0.1], [0.2, 0.2], [0.9, 0.1], [0.9, 0.9]])
    views = None if kind == "cells" else np.array([0, 0, -1, -1])
    bags = [Bag(rows, positions, views=views) for rows in descriptors]
    cell_means = np.c_[descriptors[:, :2].mean(axis=1), descriptors[:, 2], descriptors[:, 3]]
    embeddings = cell_means if kind == "cells" else descriptors[:, 2]
    embeddings = normalize(embeddings - embeddings[:12].mean(axis=0))
    expected = neighbors.NearestCentroid().fit(embeddings[:12], Y_TRAIN).predict(embeddings[12:])
    predicted = NearestCentroid(grid=2).fit(bags[:12], Y_TRAIN).predict(bags[12:])
    assert predicted.tolist() == expected.tolist()
