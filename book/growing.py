# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Incremental learning
#
# Somebody brings ten more images, or a new class. Must we train the whole model again?
#
# Training is not cheap. A hundred classes of 15 images make 150,000 pairs of an image and a class.
# Metric learning gives each pair a [Gram matrix](#gram-matrix) $S_{ic}$, and together they fill
# gigabytes. Section 2.4 of the paper has two ways to pay less, and one way not to pay twice. In
# this chapter you will
#
# - find the triplets that the solver can ignore;
# - trade full metrics for diagonal ones;
# - add images and classes to a trained model.

# %% tags=["parameters"]
dataset = "demo"  # or scene15, sports8, corel10, caltech101, or a folder
classes = 6  # use at most this many of its classes
train = None  # training images per class; None is up to 20
test = None  # test images per class, likewise
seed = 0
tradeoff = 1.0  # λ, for the metrics
margin = 0.02  # their margin

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from i2cdml import I2CDML, NBNN, paper, plots
from i2cdml.experiments.jobs import time_call
from i2cdml.features.feature_set import FeatureSet
from i2cdml_book import checks
from i2cdml_book.notebook import (
    display_figure,
    display_table,
    display_text,
    format_comparison,
    format_record_source,
    load_benchmark,
    load_chapter_data,
    load_records,
    report_results,
)

split = load_chapter_data(dataset, classes, train, test, seed)
labels, test_count = split.train.target, len(split.test)

# %% [markdown]
# (active-set)=
# ## The active set
#
# A *triplet* is a training image, its own class and one wrong class. Its *gap* is the distance to
# the wrong class less the distance to its own, and it is *violated* if the gap is under the
# margin. The [hinge loss](#hinge-loss) of every other triplet is zero, so only the violated ones
# enter the gradient.
#
# A triplet that clears the margin by a long way is unlikely to be violated a few small steps
# later. So the solver keeps an **active set**, the triplets that are violated or nearly so, and
# on most steps it looks at no others.
#
# To see the gaps we use the parts that `I2CDML` is made of. A `MemoryBank` holds the training
# features, a `ClassNeighborSearch` finds their neighbours, and a `MetricLearner` fits a
# `LearnedDistance` to those matches. Everything that runs live on this page uses exact search.

# %%
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.distance import LearnedDistance
from i2cdml.learning.learner import LearningParams, MetricLearner
from i2cdml.search.matching import ClassNeighborSearch

bank = MemoryBank.from_features(FeatureSet.stack(split.train_bags), labels)
search = ClassNeighborSearch(bank, exact=True)
matches = search.match_training()  # leave-one-out
learner = MetricLearner(matches, bank)
loss_params = {"tradeoff": tradeoff, "margin": margin}
learned = learner.fit(LearningParams(validate=False, **loss_params)).distance

euclidean, is_own_class = LearnedDistance(), paper.own_class(labels)
scale = euclidean.compute(matches)[is_own_class].mean()


def compute_gaps(distance):
    distances = distance.compute(matches) / scale
    return (distances - distances[is_own_class][:, None])[~is_own_class]


gaps_before, gaps_after = compute_gaps(euclidean), compute_gaps(learned)
assert abs(np.sum(gaps_before < margin) - learned.history["violated"][0]) <= 1

# %% tags=["hide-input", "slide-diagram"]
figure, ax = plt.subplots()
bins = np.histogram_bin_edges([*gaps_before, *gaps_after, margin], 50)
ax.hist(gaps_before, bins, color=plots.ORANGE, alpha=0.7, label="Euclidean")
ax.hist(gaps_after, bins, color=plots.BLUE, histtype="step", lw=2, label="learned")
ax.axvline(margin, color="black", linestyle=":", label="margin")
ax.set_xlabel("Gap, as a share of the mean distance to the own class")
ax.set_ylabel("Triplets")
ax.locator_params(axis="y", integer=True)
figure.legend(loc="outside upper center", ncols=3)
display_figure(
    figure,
    "The triplets left of the dotted line are violated. Learning tries to move them across it.",
    "Histograms of the triplets' gaps before and after learning, with the margin marked.",
    split.source,
)

# %% tags=["hide-input"]
active_count = max(learned.history["active"])
display_text(
    f"Of {len(gaps_before):,} triplets, {np.sum(gaps_before < margin):,} are violated before "
    f"learning and {np.sum(gaps_after < margin):,} after it. At its largest, the active set "
    f"holds {active_count:,}, or {active_count / len(gaps_before):.0%} of them all."
)
caltech = load_records("caltech101").query("method == 'i2cdml' and grids == '5'")
histories = pd.DataFrame([components[0] for components in caltech.solver])
triplet_count = caltech.train_images.iloc[0] * (len(caltech.per_class.iloc[0]) - 1)
display_text(
    "The active set is meant for many classes, most of which are nowhere near a given image. In "
    "the records of all of Caltech-101 at 5×5, "
    f"{histories.violated.str[0].mean() / triplet_count:.0%} of {triplet_count:,} triplets start "
    "violated, and the solver works with at most "
    f"{histories.active.map(max).max() / triplet_count:.0%} at a time."
)

# %% [markdown]
# :::{dropdown} How the package keeps the active set
# It computes $S_{ic}$ only for active pairs, the most violated first, up to 15 per image or about
# a gigabyte. After 10, 20 and 40 steps, and every 40 from then on, it estimates all the other
# gaps from a sample of each image's features. Those that have come close to the margin join.
# :::

# %% [markdown] tags=["slide-equations"]
# (diagonal-metrics)=
# ## Diagonal metrics
#
# Let the *residual* $r_j$ be the difference between feature $j$ of an image and its neighbour in
# class $c$, so that $S_{ic} = \sum_j r_j r_j^\top$. A **diagonal metric** $M_c$ only rescales each
# of the $d$ entries of a descriptor, so the distance needs only the diagonal of $S_{ic}$:
#
# $$
# \operatorname{Dist}(X_i, c) = \sum_{k=1}^{d} (M_c)_{kk} \sum_j r_{jk}^2.
# $$
#
# With $d = 128$, a pair then takes 128 numbers, against 8,256 for a symmetric matrix. To keep a
# metric positive semi-definite, we only clip its diagonal at zero. In return, the metric can no
# longer model a *correlation* between two entries.

# %%
params = LearningParams(metric="diagonal", validate=False, **loss_params)
distance = learner.fit(params).distance
diagonals = distance.metrics  # shape (classes, d)

bag = split.test_bags[split.example_index]
rows = paper.neighbours(bag, split.train_bags, labels)
residuals = paper.residuals(bag, split.train_bags, rows)  # (classes, features, d)
actual = (diagonals * (residuals**2).mean(axis=1)).sum(axis=1)

matrices = np.array([np.diag(diagonal) for diagonal in diagonals])
expected = paper.distances(bag, split.train_bags, labels, metrics=matrices)
assert np.allclose(actual, expected)
from_package = distance.compute(search.match(FeatureSet.stack([bag])))
assert np.allclose(actual, from_package[0], rtol=1e-4)

# %% [markdown]
# What does that cost in accuracy? By default, [early stopping](#early-stopping) chooses how many
# steps the solver takes, and it chooses none if validation sees no clear gain. Such a model is
# just NBNN, and says nothing about its kind of metric. So we fit each kind twice: without early
# stopping, which shows what it can learn, and with it.

# %%
params = loss_params | {"exact": True}
models = {
    ("No learning", "NBNN"): NBNN(exact=True),
    ("No early stopping", "Diagonal"): I2CDML(
        metric="diagonal", validate=False, **params
    ),
    ("No early stopping", "Full"): I2CDML(validate=False, **params),
    ("Early stopping", "Diagonal"): I2CDML(metric="diagonal", **params),
    ("Early stopping", "Full"): I2CDML(**params),
}
fit_seconds, accuracies = {}, {}
for key, model in models.items():
    _, fit_seconds[key] = time_call(model.fit, split.train_bags, labels)
    accuracies[key] = split.compute_accuracy(model.predict(split.test_bags))

# %% tags=["remove-input", "slide-result"]
step_counts = {
    key: str(model.history_[0]["number"][-1])
    for key, model in models.items()
    if isinstance(model, I2CDML)
}
columns = {"Accuracy, %": accuracies, "Training, s": fit_seconds, "Steps": step_counts}
display_table(
    pd.DataFrame(columns).loc[list(models)],
    "Diagonal and full metrics. Training includes the search and any validation. Validation "
    "leaves the solver a larger active set, so equal steps can give slightly different metrics.",
    split.source,
)

# %% tags=["remove-input"]
diagonal_accuracy = accuracies["No early stopping", "Diagonal"]
full_accuracy = accuracies["No early stopping", "Full"]
sentences = [
    "Without early stopping, the accuracy of diagonal metrics against full ones is "
    f"{format_comparison(diagonal_accuracy, full_accuracy, test_count)}."
]
for kind in ("Diagonal", "Full"):
    if not models["Early stopping", kind].has_learned_:
        sentences.append(
            f"For {kind.lower()} metrics, validation chose no learning, so that row of the "
            "table repeats NBNN's accuracy."
        )
display_text(" ".join(sentences))
scenes = load_records("scene15", "choices")
recorded = scenes.set_index(["method", "variant"]).accuracy
display_text(
    f"A whole dataset measures the cost more precisely. On {scenes.test_images.iloc[0]:,} test "
    f"images of Scene-15 at 4×4, NBNN scores {recorded['nbnn', 'default']:.1f}, diagonal metrics "
    f"{recorded['i2cdml', 'diagonal metrics']:.1f}, and full ones "
    f"{recorded['i2cdml', 'default']:.1f}. "
    + format_record_source("i2cdml reproduce --study choices")
)

# %% [markdown]
# (incremental-learning)=
# ## Incremental learning: new images and new classes
#
# **Incremental learning** updates a trained model with new data, without training it from scratch.
# If the data bring new classes, it is called **class-incremental** learning. Here, most of the work
# that was done is still good.
#
# 1. The new features search the whole training set.
# 2. The old features search *only the new images*, and keep their neighbour unless they find a
#    nearer one. Under exact search, that gives the same distances as searching from scratch.
# 3. The solver gets a **warm start**: it begins at the learned metrics, and takes a quarter of the
#    steps. A new class begins at the mean metric, and then the solver takes all the steps.
#    Weights, if any, are learned again.
#
# The method `partial_fit` does this. We hold some images back, add them later, and check step 2.
# For that, `left_out()` gives the training images' [leave-one-out](#leave-one-out) Euclidean
# distances to the classes.

# %%
bags = np.fromiter(split.train_bags, object)
full_model = models["Early stopping", "Full"]

additions = {"Adding every tenth image": np.arange(len(bags)) % 10 == 0}
if len(split.class_names) > 2:
    additions["Adding the last class"] = labels == labels.max()

updated_models, update_seconds = {}, {}
for name, is_new in additions.items():
    model = updated_models[name] = I2CDML(**params).fit(bags[~is_new], labels[~is_new])
    _, update_seconds[name] = time_call(model.partial_fit, bags[is_new], labels[is_new])

    order = np.argsort(is_new, kind="stable")  # the new images now come last
    assert np.allclose(model.left_out(), full_model.left_out()[order], rtol=1e-3)


# %% tags=["remove-input"]
def display_update_table(results, caption, source):
    """Display (seconds, accuracy) by name. The first entry is a fit from scratch."""
    frame = pd.DataFrame(results, ["Time, s", "Accuracy, %"]).T
    frame.insert(1, "Time, %", 100 * frame["Time, s"] / frame["Time, s"].iloc[0])
    display_table(frame, caption, source)


key = "Early stopping", "Full"
results = {"From scratch": (fit_seconds[key], accuracies[key])}
sentences = ["How does the accuracy compare with a fit from scratch?"]
for name, model in updated_models.items():
    accuracy = split.compute_accuracy(model.predict(split.test_bags))
    results[name] = update_seconds[name], accuracy
    sentences.append(
        f"{name}: {format_comparison(accuracy, accuracies[key], test_count)}."
    )
    if not model.has_learned_:
        sentences.append(
            "Validation chose no learning for that model, so it equals NBNN."
        )
display_update_table(
    results,
    "Ways to a model of the same training set. An addition is timed without the earlier fit. "
    "The solver starts from another point in each, so the metrics need not be the same.",
    split.source,
)
display_text(" ".join(sentences))

# %% tags=["remove-input", "slide-result"]
record = load_benchmark("incremental")
display_update_table(
    {
        row["case"].capitalize(): (row["seconds"], row["accuracy"])
        for row in record["rows"]
    },
    "An update beside a fit on one split of all of Scene-15, with the default approximate "
    f"search ({record['hardware']}).",
    format_record_source("python -m benchmarks incremental"),
)

# %% tags=["remove-cell"]
report_results(
    {
        "NBNN accuracy": accuracies["No learning", "NBNN"],
        "Diagonal accuracy": diagonal_accuracy,
        "Full accuracy": full_accuracy,
        "Accuracy after an update": results["Adding every tenth image"][1],
    }
)

# %% [markdown]
# A neural network that is trained on new classes tends to lose the old ones, which is called
# **catastrophic forgetting**. This model keeps all its training features, so it has nothing to
# forget. Its size and its search time grow with the training set instead.
#
# Four cases go differently.
#
# Much has changed
# : `partial_fit` keeps the number of steps that validation chose, until the training set has grown
# by half, or a class joins a model that had found nothing worth learning. Then it validates and
# learns from scratch.
#
# The model is a `MultiView`
# : That classifier, from [a later chapter](#late-fusion), stores no matches, so that it stays
# small. Its `partial_fit` adds a small batch to the search index without learning, and the new
# images count at once. It learns again once the training set has grown by a fifth since it last
# learned.
#
# An image comes again
# : Under the same label, it is skipped.
#
# An image comes again under a new label
# : It moves to that class, which is how to correct a mistake. The old matches are then wrong, so
# the model searches and learns from scratch.

# %%
model = NBNN().fit(bags, labels).partial_fit(bags[:1], [1])  # it was of class 0
assert len(model.labels_) == len(labels)
assert np.sum(model.labels_ == 1) == np.sum(labels == 1) + 1

# %% [markdown]
# ## Recap
#
# - The solver looks only at the active set: the triplets that are violated or nearly so. With many
#   classes, that bounds its time and memory.
# - A diagonal metric needs 128 numbers for a pair, where a full one needs 8,256.
# - Incremental learning runs only the searches that involve the new images, and gives the solver a
#   warm start.
#
# ## Check yourself
#
# :::{dropdown} Why may the solver ignore a triplet that clears the margin by far?
# Its hinge loss and its gradient are zero. A few small steps are unlikely to change that, and the
# next full check catches it if they do.
# :::
#
# :::{dropdown} What can a full metric express that a diagonal one cannot?
# A correlation: that a rise in one entry costs little when it comes with a fall in another, as
# when an edge moves a little within the patch.
# :::
#
# :::{dropdown} Which searches does an update save?
# Those of old features among old images. Their result is the neighbour that is already known.
# :::
#
# ## Exercises
#
# **1. On paper.** A training set grows so that a share $s$ of it is new. What share of an exact
# search from scratch does the update need? Evaluate it at $s = 0.1$.
#
# :::{dropdown} Solution
# Only old against old is saved, so the share is $1 - (1 - s)^2 = 2s - s^2$, or 19%.
# :::
#
# **2.** A **learning curve** gives a model's score against the size of its training set. Write
# `compute_learning_curve(model, batches, score)`. The `model` is not yet fitted, and each of the
# `batches` is a pair of bags and labels. Add them to the model one by one, without starting again,
# and return a list of `score(model)` after each.


# %% tags=["solution"]
def compute_learning_curve(model, batches, score):
    curve = []
    for new_bags, new_labels in batches:
        model.partial_fit(new_bags, new_labels)
        curve.append(score(model))
    return curve


# %% tags=["check"]
checks.require_answers("compute_learning_curve")


class FitCounter(NBNN):
    fit_count = 0

    def fit(self, X, y):
        self.fit_count += 1
        return super().fit(X, y)


toy_bags = np.random.default_rng(0).random((12, 5, 2))
toy_batches = [(list(x), [0, 1] * (len(x) // 2)) for x in np.split(toy_bags, [4, 6])]
counter = FitCounter()
checks.expect_close(
    compute_learning_curve(counter, toy_batches, lambda model: len(model.labels_)),
    [4, 6, 12],
    "the number of images in the model after batches of 4, 2 and 6",
    "Give each batch to `model`, then call `score(model)`.",
    mistakes={
        "`fit` forgets the earlier batches. Use `partial_fit`.": [4, 2, 6],
        "Score inside the loop, before the next batch comes.": [12, 12, 12],
    },
)
checks.expect(
    counter.fit_count <= 1,
    "Update the given `model` with `partial_fit`. Do not fit from scratch.",
)
batch_count = min(4, split.split_params["train"])  # so that each has every class
curve = compute_learning_curve(
    I2CDML(metric="diagonal", validate=False, **params),
    [(bags[k::batch_count], labels[k::batch_count]) for k in range(batch_count)],
    lambda model: split.compute_accuracy(model.predict(split.test_bags)),
)
checks.report_success(
    f"Without early stopping, diagonal metrics score {', '.join(f'{x:.1f}' for x in curve)} as "
    f"the batches come. Fitted at once, they scored {diagonal_accuracy:.1f}."
)

# %% [markdown]
# **3.** Is the diagonal of a full metric as good as a metric that was learned as a diagonal? Write
# `get_diagonals(metrics)`. It takes full metrics of shape (classes, $d$, $d$), and returns each
# one's diagonal, in shape (classes, $d$).


# %% tags=["solution"]
def get_diagonals(metrics):
    return np.diagonal(metrics, axis1=1, axis2=2)


# %% tags=["check"]
checks.require_answers("get_diagonals")
toy = np.array([[[2.0, 1], [1, 3]], [[5, -2], [-2, 4]]])
checks.expect_close(
    get_diagonals(toy),
    [[2, 3], [5, 4]],
    "the diagonals of two 2×2 metrics",
    "Row c should be the diagonal of `metrics[c]`.",
    mistakes={
        "That diagonal runs across the classes. Name the last two axes.": toy.diagonal(),
        "Those are eigenvalues, which belong to rotated axes.": np.linalg.eigvalsh(toy),
    },
)
truncated = LearnedDistance(metrics=np.array(get_diagonals(learned.metrics)))
distances = truncated.compute(search.match(FeatureSet.stack(split.test_bags)))
accuracy = split.compute_accuracy(distances.argmin(axis=1))
checks.report_success(
    f"Without early stopping, metrics learned as diagonals scored {diagonal_accuracy:.1f}. The "
    f"diagonals of full metrics score {accuracy:.1f}: "
    f"{format_comparison(accuracy, diagonal_accuracy, test_count)}."
)

# %% [markdown]
# ## Further reading
#
# The solver of large-margin nearest neighbour, or LMNN {cite:p}`weinberger2009`, also works on an
# active set, and checks all triplets only now and then. {cite:t}`mensink2013` learn a metric once,
# and then add a class by computing just its mean. iCaRL {cite:p}`rebuffi2017` carries that to
# class-incremental learning in neural networks, and stores a few images of each class against
# catastrophic forgetting.
