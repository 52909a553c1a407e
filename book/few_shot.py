# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Few-shot learning
#
# Can a classifier learn a new class from one image, or from five?
#
# NBNN needs no training, and one image already gives it hundreds of descriptors. That made the
# image-to-class distance a natural tool for **few-shot learning**, where it returned in 2019 as
# the last layer of a neural network. In this chapter you will
#
# - evaluate on *N*-way *K*-shot episodes, with confidence intervals;
# - write that layer as an estimator of your own, and test it without editing the package;
# - fit a metric to a loss of your own, and hand it to `I2CDML`;
# - see whether local descriptors still help once the features come from a large network.

# %% tags=["parameters"]
dataset = "demo"  # or scene15, sports8, corel10, caltech101, or a directory
classes = 10  # use at most this many of its classes
ways = 5  # classes per episode
train = 5  # shots: we compare 1 with this many
test = None  # test images per class; None is up to 20, of which an episode takes 5
episodes = 30
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from i2cdml import I2CDML, NBNN, Bag, DenseSIFT, evaluate, paper
from i2cdml.baselines.embeddings import NearestCentroid
from i2cdml.classifiers.intervals import compute_mean_interval
from i2cdml.experiments import studies
from i2cdml.experiments.trials import draw_episode
from i2cdml_book import checks, notebook

split = notebook.load_chapter_data(dataset, classes, train, test, seed)
ways = min(ways, len(split.class_names))
shots, query_count = split.split_params["train"], min(5, split.split_params["test"])
sift = DenseSIFT(max_side=128)  # small images keep the episodes quick

# %% [markdown] tags=["slide-equations"]
# (few-shot-learning)=
# ## Few-shot learning in N-way K-shot episodes
#
# With one training image per class, accuracy depends mostly on which image was drawn. So the field
# tests on many small tasks, called **episodes** {cite:p}`vinyals2016`. An ***N*-way *K*-shot**
# episode draws $N$ classes. It gives the classifier $K$ labelled images of each, the **support
# set**, and tests it on other images of those classes, the **query set**.
#
# If $E$ episodes have accuracies with mean $\bar a$ and standard deviation $s$, papers report the
# **95% confidence interval** of the mean:
#
# $$
# \bar a \pm 1.96 \, \frac{s}{\sqrt{E}}.
# $$
#
# The package replaces 1.96 by Student's $t$ quantile, which is larger when $E$ is small.

# %% tags=["hide-input", "slide-diagram"]
shown_count = min(2, query_count)
episode = draw_episode(split.dataset, ways, 1, shown_count, seed)
fig, axes = plt.subplots(1 + shown_count, ways, figsize=(5, 3.4))
for column, label in zip(axes.T, np.unique(episode.train.target)):
    sides = episode.train, episode.test
    images = [image for side in sides for image in side.images[side.target == label]]
    for ax, bag in zip(column, sift.transform(images)):
        ax.imshow(bag.image, cmap="gray", vmin=0, vmax=255)
        ax.set(xticks=[], yticks=[])
    column[0].set_title(split.class_names[label][:10])
for ax, role in zip(axes[:, 0], ["Support", "Query", "Query"]):
    ax.set_ylabel(role)
notebook.display_figure(
    fig,
    f"A {ways}-way 1-shot episode. The top row is all that the classifier learns from. "
    "It must then assign each query image to one of the columns.",
    "A grid of images with one column per class: a support image above its query images.",
    f"From {notebook.format_dataset_name(split.dataset.name)}, seed {seed}.",
)

# %% [markdown] tags=["slide-equations"]
# ## DN4 as your own estimator
#
# The Deep Nearest Neighbor Neural Network, **DN4** {cite:p}`li2019`, treats each position of a
# convolutional feature map as a local descriptor, and ends in an image-to-class measure. Let
# $f_j$ be the query image's descriptors, and $f_{j,1}^c, \dots, f_{j,k}^c$ the $k$ that are most
# similar to $f_j$ among the support images of class $c$. The class's score is
#
# $$
# \Phi(X, c) = \sum_j \sum_{r=1}^{k} \cos\big(f_j, f_{j,r}^c\big),
# $$
#
# and the highest wins. For descriptors of unit length, $\lVert f - g \rVert^2 = 2 - 2\cos(f, g)$.
# So with $k = 1$ this is the [image-to-class distance](#image-to-class-distance) again.
#
# DN4 trains its network through this measure, on episodes of other classes. We take the measure
# alone, and give it SIFT. Any class with `fit` and `predict` in scikit-learn's style will do.


# %%
class DN4(ClassifierMixin, BaseEstimator):
    def __init__(self, k=3):
        self.k = k

    def fit(self, bags, y):
        self.classes_ = np.unique(y)
        descriptors = normalize(
            np.vstack([bag.descriptors for bag in bags], dtype="f4")
        )
        labels = np.repeat(y, [len(bag) for bag in bags])
        self.supports_ = [descriptors[labels == c] for c in self.classes_]
        return self

    def compute_scores(self, bag):
        query = normalize(bag.descriptors.astype("f4"))
        return [np.sort(query @ s.T)[:, -self.k :].sum() for s in self.supports_]

    def predict(self, bags):
        return self.classes_[[np.argmax(self.compute_scores(bag)) for bag in bags]]


# %% [markdown]
# With $k = 1$, it agrees with NBNN on normalised descriptors. A blank patch has a descriptor of
# zeros and no direction, so the check leaves those out.

# %%
support, queries = (
    [
        Bag(normalize(bag.descriptors[bag.descriptors.any(axis=1)]))
        for bag in sift.transform(side.images)
    ]
    for side in (episode.train, episode.test)
)
dn4 = DN4(k=1).fit(support, episode.train.target)
cosines = [np.divide(dn4.compute_scores(bag), len(bag)) for bag in queries]
distances = NBNN(exact=True).fit(support, episode.train.target).distances(queries)
assert np.allclose(distances, 2 - 2 * np.array(cosines), atol=1e-5)

# %% [markdown]
# ## The nearest-centroid baseline
#
# The simplest rival discards the local descriptors. It turns each image into one vector, its
# **embedding**, and picks the class whose mean embedding, or **prototype**, is nearest. That is the
# **nearest-centroid classifier**, the last layer of prototypical networks {cite:p}`snell2017`. Ours
# centres and normalises the embeddings first, like SimpleShot {cite:p}`wang2019`. With SIFT, its
# embedding is the mean descriptor of each cell of a grid.
#
# `evaluate` takes a dictionary of pipelines, and `ways` makes each split an episode. It describes
# each image once, however many episodes and methods use it.

# %%
methods = {
    "Nearest centroid": make_pipeline(sift, NearestCentroid()),
    "NBNN": make_pipeline(sift, NBNN()),
    "DN4": make_pipeline(sift, DN4()),
    "Nearest centroid, 2×2": make_pipeline(sift, NearestCentroid(grid=2)),
    "NBNN, 2×2": make_pipeline(sift, NBNN(grids=(2,))),
}
protocol = dict(ways=ways, test=query_count, splits=episodes, seed=seed)
accuracies = {}
for count in (1, shots):
    records = evaluate(split.dataset, methods, train=count, **protocol)
    accuracies[count] = records.pivot(index="seed", columns="method", values="accuracy")


# %% tags=["hide-input"]
def format_interval(values, sign=""):
    low, high = compute_mean_interval(values) or (0, np.nan)
    return f"{np.mean(values):{sign}.1f} ± {(high - low) / 2:.1f}"


table = {f"{k}-shot": each.apply(format_interval) for k, each in accuracies.items()}
source = (
    f"Live on {notebook.format_dataset_name(split.dataset.name)}: {episodes} episodes with "
    f"{query_count} queries per class, from {len(split.class_names)} classes."
)
notebook.display_table(
    pd.DataFrame(table).loc[list(methods)],
    f"{ways}-way accuracy in percent, with 95% confidence intervals. Guessing would score "
    f"{100 / ways:.0f}%. The last two rows also use each patch’s position.",
    source,
)

# %% tags=["remove-cell"]
notebook.report_results(
    {
        f"{name}, {label}": accuracies[count][name].mean()
        for name in ("Nearest centroid", "NBNN", "DN4")
        for label, count in [("one shot", 1), ("all shots", shots)]
    }
)

# %% [markdown]
# All methods see the same episodes, so compare them by their
# [paired differences](#paired-differences), in which an episode's difficulty cancels.


# %% tags=["remove-input"]
def format_difference(differences):
    low, high = compute_mean_interval(differences) or (0, 0)
    verdict = "ahead" if low > 0 else "behind" if high < 0 else "level within the noise"
    return f"{verdict} ({format_interval(differences, '+')} points)"


for name, rival in [("NBNN", "Nearest centroid"), ("DN4", "NBNN")]:
    one, several = (format_difference(a[name] - a[rival]) for a in accuracies.values())
    notebook.display_text(
        f"Against {rival.replace('Nearest', 'the nearest')}, {name} is {one} with one shot, and "
        f"{several} with {shots}."
    )
if split.dataset.name == "demo":
    notebook.display_text(
        "The demo is hard with so few images. Its brush strokes mostly have a random angle, so a "
        "query tends to match whichever support image has similar strokes."
    )

# %% [markdown] tags=["slide-equations"]
# ## Metrics from your own loss
#
# The paper's [hinge loss](#hinge-loss) is one way to choose a metric $M$. Here is another. Let $S$
# be the mean [Gram matrix](#gram-matrix) of the residuals between each training image and its
# neighbours in its own class. If those residuals are Gaussian, their negative log-likelihood is, up
# to constants,
#
# $$
# L(M) = \operatorname{tr}(M S) - \log \det M,
# $$
#
# which is least at $M = S^{-1}$: directions in which true matches differ count for less. A few
# images estimate $S$ poorly, so we **shrink** it halfway towards a multiple of the identity. All
# classes share it, which did better than one matrix each on the demo's seeds 100 and 101.


# %%
def fit_gaussian_metric(bags, labels, shrinkage=0.5):
    grams = paper.gram_matrices(bags, labels)  # images, classes, d, d
    S = grams[np.arange(len(bags)), labels].mean(axis=0)
    S *= len(S) / np.trace(S)  # a mean eigenvalue of 1, like the identity's
    return np.linalg.inv((1 - shrinkage) * S + shrinkage * np.eye(len(S)))


# %% [markdown]
# `I2CDML(init=...)` starts from this in place of the identity. With `max_steps=0` it keeps it, and
# you get the package's search, explanations and model files. Otherwise Algorithm 1 continues from
# it. `init` also takes one matrix per class, which could come from PyTorch or JAX.

# %%
train_bags, test_bags = (sift.transform(s.images) for s in (split.train, split.test))
metric = fit_gaussian_metric(train_bags, split.train.target)
models = {
    "NBNN": NBNN(),
    "Hinge loss": I2CDML(),
    "Gaussian loss": I2CDML(init=metric, max_steps=0),
    "Gaussian, then hinge loss": I2CDML(init=metric, validate=False),
}
scores = {
    name: split.compute_accuracy(
        model.fit(train_bags, split.train.target).predict(test_bags)
    )
    for name, model in models.items()
}
assert np.allclose(models["Gaussian loss"].metrics_[0], metric, atol=1e-3)

# %% tags=["remove-input"]
comparisons = {
    name: (score, notebook.format_comparison(score, scores["NBNN"], len(split.test)))
    for name, score in scores.items()
}
comparisons["NBNN"] = scores["NBNN"], None
has_learned = models["Hinge loss"].has_learned_
notebook.display_table(
    pd.DataFrame(comparisons, ["Accuracy", "Against NBNN"]).T,
    "Metrics from two losses, on a single split."
    + (
        ""
        if has_learned
        else " Validation chose no step of the hinge loss, so that row is NBNN."
    ),
    split.source,
)

# %% [markdown]
# The last model turns validation off. Its initial metric has seen every training image, so
# none is left to validate on.
#
# ## Recorded episodes on photographs
#
# Do local descriptors still help on real images, and with a modern network? The study `few-shot`
# runs 5-way episodes on SIFT and on the frozen [vision transformer](#vision-transformer) DINOv2.
#
# - With SIFT, the nearest centroid, NBNN and I2CDML all use a 4×4 grid, which we did not tune.
# - With DINOv2, the nearest centroid uses the **class token**, the network's own summary of the
#   image, and NBNN uses all the tokens. The **linear probe** is a logistic regression on the
#   network's summaries. With five shots it tunes itself by cross-validation.

# %% tags=["hide-input", "slide-result"]
LABELS = {
    "nearest-centroid-sift": ("SIFT", "Nearest centroid"),
    "nbnn": ("SIFT", "NBNN"),
    "i2cdml": ("SIFT", "I2CDML"),
    "nearest-centroid": ("DINOv2", "Nearest centroid"),
    "linear-probe": ("DINOv2", "Linear probe"),
    "nbnn-deep": ("DINOv2", "NBNN"),
}
recorded, samples = {}, []
for name, experiment in studies.STUDIES["few-shot"].items():
    title = notebook.format_dataset_name(name)
    samples.append(
        "{1} images from each of {0} classes of {2}".format(*experiment.subset, title)
    )
    for variant, rows in notebook.load_records(name, "few-shot").groupby("variant"):
        recorded[title, variant] = rows.set_index("method").per_episode.map(np.array)
recorded = pd.DataFrame(recorded).loc[list(LABELS)]
record_source = notebook.format_record_source("i2cdml reproduce --study few-shot")
notebook.display_table(
    recorded.map(format_interval).set_axis(pd.MultiIndex.from_tuples(LABELS.values())),
    f"5-way accuracy with 95% confidence intervals, over {experiment.episode_count} episodes with "
    f"{experiment.test} queries per class. They come from a seeded sample of {samples[0]}, and of "
    f"{samples[1]}. The intervals do not cover the choice of that sample.",
    record_source,
)

# %% tags=["hide-input"]
pairs = [
    ("nbnn", "nearest-centroid-sift"),
    ("i2cdml", "nbnn"),
    ("nbnn-deep", "nearest-centroid"),
    ("linear-probe", "nearest-centroid"),
]
differences = {
    (LABELS[a][0], f"{LABELS[a][1]} − {LABELS[b][1]}"): recorded.loc[a]
    - recorded.loc[b]
    for a, b in pairs
}
notebook.display_table(
    pd.DataFrame(differences).T.map(format_interval, sign="+"),
    "Paired differences in points, on the same episodes. A difference that is smaller than its "
    "interval is within the noise.",
    record_source,
)

# %% [markdown]
# **With SIFT, the image-to-class distance needs a few shots.** With one, it is just ahead of the
# nearest centroid on scenes and just behind on objects, and I2CDML has nothing to learn from.
# With five, a query can combine patches of several images. NBNN is then well ahead on scenes, and
# learned metrics add a few points on both datasets.
#
# **With DINOv2, the class token is level or ahead.** Matching its tokens one by one gains nothing
# over a nearest centroid, and loses on Caltech-101 with one shot. The features matter far more than
# the classifier: one shot of DINOv2 beats five of SIFT. That network was pretrained on a very large
# collection of images, which may include these, so the classes are new only to the classifier. On
# such features, local matches are worth having for their explanations.
#
# ## Recap
#
# - Few-shot accuracy is a mean over *N*-way *K*-shot episodes, with a confidence interval.
# - DN4's measure is the image-to-class distance with cosines and $k$ neighbours.
# - `evaluate` runs any scikit-learn pipeline, and `I2CDML(init=...)` takes metrics from any loss.
# - Local matching helps SIFT with five shots. On frozen DINOv2, the class token is as good.
#
# ## Check yourself
#
# :::{dropdown} Why can the hinge loss learn nothing from a 1-shot episode?
# It compares an image's distance to its own class, with the image left out, with its distances to
# the others. With one image per class, nothing is left in its own class.
# :::
#
# :::{dropdown} Two methods' intervals overlap. Are the methods level?
# Not necessarily. Much of each interval comes from easy and hard episodes, which both methods
# share. The interval of their paired differences can be far narrower.
# :::
#
# :::{dropdown} Would a million episodes give the exact accuracy on new images?
# No. They would give the exact mean over episodes of these images. Another sample of images or of
# classes would give another mean, and the interval does not include that.
# :::
#
# ## Exercises
#
# **1. On paper.** The accuracies of 1-shot episodes have a standard deviation of 10 points. How
# wide is the interval from 600 episodes, a usual number? How many does ±0.2 points take?
#
# :::{dropdown} Solution
# $1.96 \cdot 10 / \sqrt{600} = 0.8$, so ±0.8 points. A quarter of that takes 16 times as many
# episodes: 9,600.
# :::
#
# **2.** Write `compute_half_width(a, b)` for two methods' accuracies on the same episodes. It
# returns the half-width of the 95% interval of their mean difference. Use 1.96, and the sample
# standard deviation, which divides by $E - 1$.


# %% tags=["solution"]
def compute_half_width(a, b):
    return 1.96 * np.std(a - b, ddof=1) / np.sqrt(len(a))


# %% tags=["check"]
checks.require_answers("compute_half_width")
a, b = np.array([52.0, 74.0, 96.0, 66.0]), np.array([50.0, 70.0, 90.0, 54.0])
checks.expect_close(
    compute_half_width(a, b),
    0.98 * np.sqrt(56 / 3),
    "the half-width for the differences 2, 4, 6 and 12",
    "Subtract episode by episode, then apply the formula of the first section.",
    mistakes={
        "Divide by E - 1 in the standard deviation.": 0.98 * np.sqrt(14),
        "Divide by the square root of the number of episodes.": 1.96 * np.sqrt(56 / 3),
        "That treats the methods as independent. Pair them.": 0.98
        * np.sqrt(a.var(ddof=1) + b.var(ddof=1)),
    },
)
a, b = (accuracies[1][name].to_numpy() for name in ("DN4", "NBNN"))
unpaired = 1.96 * np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / len(a))
checks.report_success(
    f"With one shot, DN4 minus NBNN is {np.mean(a - b):+.1f} ± {compute_half_width(a, b):.1f}. "
    f"Unpaired, it would be ± {unpaired:.1f}."
)

# %% [markdown]
# **3.** Write `compute_prototype_distances(support, labels, queries)`. The rows of `support` and
# `queries` are embeddings, and `labels` numbers the classes from 0. It returns the squared distance
# from each query to each class's prototype, with one row per query.


# %% tags=["solution"]
def compute_prototype_distances(support, labels, queries):
    prototypes = [support[labels == c].mean(axis=0) for c in np.unique(labels)]
    return ((queries[:, None] - prototypes) ** 2).sum(axis=2)


# %% tags=["check"]
checks.require_answers("compute_prototype_distances")
points = np.array([[0.0, 0.0], [4.0, 4.0], [2.0, 0.0], [4.0, 8.0]])
targets = np.array([[1.0, 2.0], [4.0, 4.0], [0.0, 0.0]])
expected = np.array([[4, 25], [25, 4], [1, 52]])
checks.expect_close(
    compute_prototype_distances(points, np.array([0, 1, 0, 1]), targets),
    expected,
    "the distances of three queries to two prototypes",
    "Average each class's rows of `support`, then measure from each query.",
    mistakes={
        "Square the distances.": np.sqrt(expected),
        "Return one row per query.": expected.T,
        "That is the mean distance. Average the embeddings first.": expected + [1, 4],
    },
)
means = [
    np.array([bag.descriptors.mean(axis=0) for bag in s])
    for s in (train_bags, test_bags)
]
nearest = np.argmin(
    compute_prototype_distances(means[0], split.train.target, means[1]), axis=1
)
checks.report_success(
    f"On mean descriptors it scores {split.compute_accuracy(nearest):.1f}%, where NBNN scored "
    f"{scores['NBNN']:.1f}%."
)

# %% [markdown]
# ## Further reading
#
# Caltech-101 was collected to study learning from few examples {cite:p}`feifei2004`.
# {cite:t}`vinyals2016` introduced episodes, and {cite:t}`snell2017` prototypes.
# {cite:t}`kuzborskij2016` gave NBNN the descriptors of a convolutional network, and
# {cite:t}`li2019` trained the network through it. Such **meta-learning** trains on episodes of
# other classes. {cite:t}`wang2019` and {cite:t}`tian2020` found that a good frozen embedding, with
# a nearest centroid or a linear classifier, rivals it. Their benchmarks, such as miniImageNet,
# differ from ours, so do not compare their figures with this chapter's.
