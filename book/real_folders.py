# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Real folders
#
# A benchmark has classes of one size, no photograph twice, no test image from outside, and few
# wrong labels. Your folder may have none of that. What does the package do about it, and how well
# does that work?
#
# This chapter measures four things that `fit` does unasked, against *class imbalance*, *data
# leakage*, *out-of-distribution* images and *label noise*. [Your own images](own_images) showed how
# to use them.

# %% tags=["parameters"]
dataset = "demo"  # or scene15, sports8, corel10, caltech101, or a directory
classes = 6  # use at most this many of its classes
train = 8  # training images per class
test = 8  # test images per class
seed = 0

# %% tags=["hide-input"]
import tempfile
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from i2cdml import Dataset, evaluate, make_method, plots
from i2cdml.features.image_io import load_image
from i2cdml_book import notebook
from i2cdml_book.notebook import (
    display_figure,
    display_table,
    display_text,
    format_dataset_name,
    format_mean_std,
    format_record_source,
    load_benchmark,
    load_chapter_data,
    load_records,
)

RECORDED_DATASETS = ["scene15", "corel10", "caltech101"]
split = load_chapter_data(dataset, classes, train, test, seed)
rng = np.random.default_rng(seed)

# %% [markdown]
# (class-imbalance)=
# ## Class imbalance
#
# A class with more training features has a nearer neighbour for everything, so a small class is
# hardly ever the answer. The cure is a [class bias](#class-bias): one offset for each class, added
# to its distances. Every method that learns uses it, once some class has over a fifth more images
# than another.
#
# Each draw below picks six classes, and trains on 60, 40, 20, 8, 4 and 2 of their images. It tests
# on up to 20 of each. Our sample of Caltech-101 has fewer images, so its largest classes have about
# 34. We compare `best-sift` with two alternatives. The first has 126 axes, and no class bias,
# metrics or query weighting. The second is *undersampling*: it evens the classes out by throwing
# away all but four images of each.

# %% tags=["hide-input"]
variants = {
    "no offsets": "No class bias",
    "at most 4": "Undersampled",
    "offsets": "best-sift",
}
records = pd.concat(load_records(name, "uneven") for name in RECORDED_DATASETS)
accuracies = records.pivot(
    index=["dataset", "seed"], columns="variant", values="accuracy"
)[list(variants)].rename(columns=variants)
summary = accuracies.groupby("dataset").agg(format_mean_std).loc[RECORDED_DATASETS]
display_table(
    summary.rename(format_dataset_name),
    "Mean per-class accuracy in percent, ± its standard deviation over ten draws.",
    format_record_source("i2cdml reproduce --study uneven"),
)
gains = accuracies.rsub(accuracies["best-sift"], axis=0).groupby("dataset").mean()
gains_by_dataset = [
    f"{gains.Undersampled[name]:+.1f} on {format_dataset_name(name)}"
    for name in RECORDED_DATASETS
]
display_text(
    f"Against the first, best-sift gains {gains['No class bias'].mean():+.1f} points on "
    f"average. Against undersampling, it gains {', '.join(gains_by_dataset)}."
)

# %% [markdown]
# The form of the bias was chosen on development splits of Scene-15 and Caltech-101, which share
# images with these. Corel took no part.
#
# (data-leakage)=
# ## Near-duplicates and data leakage
#
# Cameras take bursts, and people keep resized, cropped and mirrored copies. These are
# *near-duplicates*. If one is in the training set and another in the test set, the test is passed
# from memory, which is a form of *data leakage*. Training suffers too: an image that matches its
# own copy looks easy, so nothing is learned from it and the confidence is far too high.
#
# We can make leakage plain by giving images labels that mean nothing. Each image gets one of three
# random labels, and is saved with two copies.

# %%
directory = tempfile.TemporaryDirectory()
image_count = min(24, len(split.train))
random_labels = rng.permutation(image_count) % 3
paths = []
for index, chosen in enumerate(rng.permutation(len(split.train))[:image_count]):
    original = Image.fromarray(load_image(split.train.images[chosen], 200).to_uint8())
    cropped = ImageOps.crop(original, min(original.size) // 25)
    mirrored = ImageOps.mirror(original)
    for kind, image in enumerate([original, cropped, mirrored]):
        paths.append(Path(directory.name, f"{index}-{kind}.jpg"))
        image.save(paths[-1], quality=90)

copies = Dataset.of(paths, random_labels.repeat(3))
group_count = len(set(copies.groups))
grouped = evaluate(copies, "nbnn", folds=4, cache=False).accuracy.mean()
ungrouped = replace(copies, published=True)  # so that its splits ignore the groups
leaked = evaluate(ungrouped, "nbnn", folds=4, cache=False).accuracy.mean()

# %% tags=["hide-input"]
figure, axes = plt.subplots(1, 3, figsize=(6, 2.2))
for ax, path, title in zip(axes, paths, ["Original", "Cropped", "Mirrored"]):
    ax.imshow(Image.open(path))
    ax.set_title(title)
    ax.set_axis_off()
display_figure(
    figure,
    "Three different files that show one image.",
    "An image beside a cropped copy and a mirrored copy of it.",
    split.source,
)
directory.cleanup()
display_text(
    f"The {len(copies)} files show {image_count} images, and the package finds "
    f"{group_count} groups. Guessing scores 33%. Cross-validation that ignores the groups "
    f"reports {leaked:.0f}%, and with each group in one fold it reports {grouped:.0f}%."
)

# %% tags=["remove-cell"]
notebook.report_results({"Ignoring groups": leaked, "Keeping groups": grouped})

# %% [markdown]
# The finder resizes each image to 128 pixels a side, and has two tests.
#
# Copies
# : A 12×12 reduction of the image, in all eight rotations and reflections, selects the two most
#   similar other images. Each is *registered* to it, which means shifted and scaled until the two
#   line up. They are copies if their fine detail then agrees in every block of an 8×8 grid. Two
#   different bottles under one camera fail this, since some block differs.
#
# Bursts
# : The image is described by SIFT, less the mean of all images at each position, which removes a
#   fixed background. Its patches are matched among all the other images, and the four that get the
#   most matches are compared with it alone. They belong to a burst if at least 45% of their patches
#   are *mutual nearest neighbours*, and have all moved the same way.
#
# Copies of copies join the same *group*. A group stays on one side of a split, and in one fold of
# validation. In `best-sift` and `best-deep`, a training image never matches its own group. A group
# that is nearly all of a large class may be a fixed camera, so it is reported and not held out. The
# [reference](reference/directories) has that rule, and what the finder misses.
#
# Leakage is as large on real photographs. The [magnetic tiles](reference/datasets) were each
# photographed under several exposures. We lay out a folder of up to 40 photographs of each of their
# six kinds, and keep other tiles back to learn the truth.

# %% tags=["hide-input"]
bursts = pd.DataFrame(load_benchmark("bursts")["rows"])
estimates = {
    "truth": "The truth: accuracy on other tiles",
    "evaluate": "What evaluate reports",
    "held_out": "What fit reports",
    "confidence": "Mean confidence on the other tiles",
    "ungrouped": "A split that ignores the groups",
}
display_table(
    bursts[list(estimates)].agg(format_mean_std).rename(estimates).to_frame("Percent"),
    "best-sift, as a mean ± standard deviation over five folders.",
    format_record_source("python -m benchmarks bursts"),
)
errors = bursts[list(estimates)].sub(bursts.truth, axis=0)
display_text(
    f"A folder has about {bursts.images.mean():.0f} photographs in {bursts.groups.mean():.0f} "
    f"groups. Ignoring them misstates the accuracy by {errors.ungrouped.mean():+.0f} points on "
    f"average. With them, evaluate is off by {errors['evaluate'].mean():+.0f}, fit by "
    f"{errors.held_out.mean():+.0f}, and the confidence by {errors.confidence.mean():+.0f}. So "
    "few different tiles make a noisy estimate: on the worst folder, evaluate is off by "
    f"{errors['evaluate'].abs().max():.0f}."
)

# %% [markdown]
# (out-of-distribution-detection)=
# ## Out-of-distribution detection
#
# A softmax shares all its belief among the known classes, even for an image of something else.
# Noticing such an image is *out-of-distribution (OOD) detection*, or *open-set recognition*. Each
# answer has an OOD score, its `strangeness`, which draws on two kinds of evidence.
#
# The patches
# : Even the nearest class is far away, or that class hardly leads the rest. This is not enough.
#   Any image is made of edges and corners that some known class has too, and smooth noise is made
#   of very common ones.
#
# The whole image
# : One vector describes the image, and its distance to the nearest training image's is large. With
#   a network, that vector is the class token. With SIFT, it is the mean and the standard deviation
#   of each view's descriptors.
#
# Each signal becomes a *z-score*: a number of standard deviations above its mean among the training
# images, each left out in turn. The OOD score is the larger of two: the sum of those signals, and
# the whole image alone. For the second, a network's class token counts in full. The spread of the
# descriptors counts only where it is extreme, as it is for noise and stripes. This form was
# chosen on development splits of Scene-15 and Caltech-101.
#
# The training images also set the scale. A `strangeness` of 0 is their median, and 1 is the value
# that one in twenty of them passes. An image is `familiar` up to 1. Beyond that, its probabilities
# keep a share $1 / \text{strangeness}^3$ of the softmax, and the rest is split equally among the
# classes. A blank frame is near to everything, so it is detected by its contrast instead: under a
# tenth of the usual.
#
# Here a model knows only the first half of the classes. The score uses the distances from before
# learning, so we turn learning off.

# %%
known_count = max(2, len(split.class_names) // 2)
known = split.train.take(split.train.target < known_count)
describer, classifier = make_method("best-sift", metric="euclidean", weights=False)
classifier.fit(describer.transform(known.images), known.labels)

noise = rng.integers(0, 256, (4, 128, 128, 3), np.uint8)
stripes = noise[:, [0] * 128]
inputs = {
    "Known classes": split.test.images[split.test.target < known_count],
    "Other classes": split.test.images[split.test.target >= known_count],
    "Noise and stripes": [*noise, *stripes],
}
ood_scores = {
    name: classifier.answers(describer.transform(images)).strangeness
    for name, images in inputs.items()
    if len(images)
}

# %% tags=["hide-input"]
figure, ax = plt.subplots(figsize=(6, 2.2))
for row, scores in enumerate(ood_scores.values()):
    colors = np.where(scores > 1, plots.RED, plots.BLUE)
    ax.scatter(scores, row + rng.uniform(-0.2, 0.2, len(scores)), s=16, c=colors)
ax.axvline(1, color="gray", linestyle="--")
ax.set_xscale("symlog", linthresh=1)
ax.set_xlim(right=1.5 * max(1, *map(np.max, ood_scores.values())))
ax.xaxis.set_major_formatter("{x:g}")
ax.set_yticks(range(len(ood_scores)), list(ood_scores))
ax.set(xlabel="OOD score (strangeness)", ylim=(len(ood_scores) - 0.5, -0.5))
display_figure(
    figure,
    "Each dot is a test image. Red ones are past the dashed threshold at 1, and are rejected. "
    "The axis is logarithmic beyond 1.",
    "Strips of dots, which show the OOD scores of known classes, other classes and noise.",
    split.source,
)
rejected = [
    f"{name.lower()}, {np.sum(scores > 1)} of {len(scores)}"
    for name, scores in ood_scores.items()
]
display_text(f"Rejected: {'; '.join(rejected)}.")

# %% [markdown]
# The threshold aims at a *false-positive rate* of 5%. It promises nothing about the *recall*, the
# share of OOD images that are rejected, so we measure that on photographs. We train on five classes
# of 20 images, and test on those and on five others. The [AUROC](#anomaly-detection) is the chance
# that an image of another class scores higher than one of a known class. Two standard scores on
# DINOv2 are the baselines: the cosine distance to the nearest training image's class token, and
# the linear probe's largest probability.

# %% tags=["hide-input"]
held_out = pd.DataFrame(load_benchmark("strangers")["rows"])
held_out["false_positives"] = 100 - held_out.familiar
columns = {"false_positives": "False positives", "caught": "Recall", "auroc": "AUROC"}
means = held_out.groupby(["method", "dataset"], sort=False)[list(columns)].mean()
display_table(
    means.rename(index=format_dataset_name, level=1).rename(columns=columns),
    "In percent, as means of five draws.",
    format_record_source("python -m benchmarks strangers"),
    digits=0,
)
scorers = pd.concat([held_out, pd.DataFrame(load_benchmark("strangers")["baselines"])])
columns = {"auroc": "AUROC", "recall_at_5": "Recall at 5% false positives"}
display_table(
    scorers.groupby("method", sort=False)[list(columns)].mean().rename(columns=columns),
    "In percent, as means over the three datasets. This recall is read from the ROC curve, "
    "not at the model's own threshold.",
    format_record_source("python -m benchmarks strangers"),
)
recalls = held_out.groupby("method", sort=False).caught.mean()
display_text(
    " ".join(
        f"{method} rejects {recall:.0f}% of the images of other classes."
        for method, recall in recalls.items()
    )
)

# %% [markdown]
# Use `best-deep` if you must notice a new class. With `best-sift`, a `familiar` photograph may well
# be of a class that the model has never seen.
#
# (label-noise)=
# ## Label noise
#
# Wrong labels in a training set are called *label noise*. A training image that is nearer to
# another class than to its own may be in the wrong directory. `i2cdml inspect` ranks the files by
# that gap, and lists those whose gap stands out from the rest. It uses the distances from before
# learning, because the weights would have learned the wrong label too.

# %% tags=["remove-input"]
recalls = pd.DataFrame(load_benchmark("suspects")["rows"]).found
display_text(
    "With 40 training images of each class of Scene-15, and 5% of their labels swapped at "
    f"random, {recalls.mean():.0f}% of the swapped files are in the top tenth of the ranking. "
    f"The worst of five splits has {recalls.min():.0f}%. "
    + format_record_source("python -m benchmarks suspects")
)

# %% [markdown]
# ## Further reading
#
# - **Class imbalance.** {cite:t}`he2009` survey the remedies, undersampling among them.
#   {cite:t}`menon2021` add an offset to each class's score in a neural network.
# - **Leakage.** {cite:t}`kaufman2012` name its forms. {cite:t}`barz2020` find near-duplicates
#   between the training and test sets of CIFAR.
# - **OOD detection.** {cite:t}`scheirer2013` define open-set recognition. {cite:t}`hendrycks2017`
#   give the usual baseline, the largest probability, and {cite:t}`sun2022` use the distance to the
#   nearest training images.
# - **Label noise.** {cite:t}`northcutt2021` rank likely errors from held-out predictions.
