# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Anomaly detection
#
# Can a few photographs of normal parts be enough to recognise a defective one?
#
# A factory has many normal parts and hardly any defective ones, and the next defect may be of a
# kind that nobody has seen. Learning from the normal class alone is **anomaly detection**, also
# called one-class classification. In this chapter you will
#
# - see why equation 1 misses a small defect, and mend it with one change;
# - derive the paper's metric and weights for one class, in closed form;
# - set a threshold without ever seeing a defect;
# - compare the result with AnomalyDINO on real parts, and see what each idea adds.

# %% tags=["parameters"]
dataset = "demo"  # synthetic cloth; or tiles, or a directory in MVTec AD's layout
train = 8  # normal images to learn from; at least 3
test = 18  # test images of each kind; at least 3
false_alarms = 0.05  # the target false-positive rate
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from i2cdml import OneClass, PatchSIFT, explain, make_method, plots
from i2cdml.datasets.anomaly import load_anomaly_dataset
from i2cdml.defect_maps import HEATMAP_LIMIT, compute_anomaly_map
from i2cdml.experiments import defects
from i2cdml.experiments.records import read_records
from i2cdml.search import nearest
from i2cdml_book import checks, notebook
from i2cdml_book.notebook import display_figure, display_table, display_text
from i2cdml_book.synthetic_defects import draw_parts, draw_plate

if dataset == "demo":
    parts = draw_parts(train + test, test, seed)
    train_images = [part.image for part in parts[:train]]
    test_images = [part.image for part in parts[train:]]
    kinds = np.array([part.kind for part in parts[train:]])
    is_defective = kinds != "good"
else:
    train_set, test_set = load_anomaly_dataset(dataset).split(train, test, seed)
    train_images, test_images = train_set.images, test_set.images
    kinds, is_defective = test_set.labels, ~test_set.is_normal
source = (
    f"Live on {'synthetic cloth' if dataset == 'demo' else test_set.name}: {train} "
    f"training images, {sum(~is_defective)} normal and {sum(is_defective)} defective "
    f"test images, seed {seed}."
)

describer = PatchSIFT()
train_bags = list(describer.transform(train_images))
test_bags = list(describer.transform(test_images))
examples = np.flatnonzero(is_defective)[:3]

fig, axes = plt.subplots(2, 3, figsize=(5, 3.8))
for ax, bag in zip(axes[0], train_bags):
    plots.draw_image(ax, bag, "normal")
for ax, index in zip(axes[1], examples):
    plots.draw_image(ax, test_bags[index], kinds[index])
display_figure(
    fig,
    "Three training images, and three test images with a defect. Illumination, noise "
    "and pose change every pixel of an image. A defect may change only a few.",
    "Six photographs of parts. Each of the lower three has a defect.",
    source,
)

# %% [markdown] tags=["slide-equations"]
# (anomaly-detection)=
# ## Anomaly detection with a memory bank
#
# `PatchSIFT` gives each 16-pixel patch a [SIFT descriptor](#orientation-histogram), with five more
# numbers for the colour and contrast that SIFT ignores. The descriptors of all the training images
# form the **memory bank**. The *cost* of patch $j$ of a new image is the squared distance from its
# descriptor $f_j$ to the nearest descriptor $x$ in the bank:
#
# $$
# e_j = \min_{x \in \text{bank}} \lVert f_j - x \rVert^2.
# $$
#
# Drawn over the image, the costs are an **anomaly map**.

# %%
bank = np.vstack([bag.descriptors for bag in train_bags])
costs = [nearest(bag.descriptors, bank)[1] for bag in test_bags]

# %% tags=["hide-input", "slide-diagram"]
defective = examples[1]
normal = max(np.flatnonzero(~is_defective), key=lambda index: costs[index].mean())
figures, (left, right) = notebook.make_panels(2, height=3.2)
bag = test_bags[defective]
plots.draw_image(left, bag.image, kinds[defective])
heatmap = compute_anomaly_map(costs[defective], bag, describer, bag.image.shape)
figures[0].colorbar(left.imshow(heatmap, "Reds", alpha=0.7), label="Cost", shrink=0.8)
curves = [(defective, plots.RED, "defective"), (normal, plots.BLUE, "normal")]
for index, color, label in curves:
    ranks = np.arange(1, len(costs[index]) + 1)
    right.plot(ranks, np.sort(costs[index])[::-1], color=color, label=label)
    right.axhline(costs[index].mean(), color=color, linestyle=":")
right.set(xscale="log", xlabel="Rank of the patch", ylabel="Cost", ylim=0)
right.xaxis.set_major_formatter("{x:g}")
right.legend()
display_figure(
    figures,
    "The costs of a defective image, as a map and then sorted, beside those of the "
    "normal test image with the highest mean cost. Compare the left ends of the "
    "curves, and then their means, which are dotted.",
    "An image with a red region, and two curves of costs in falling order.",
    source,
)

# %% [markdown] tags=["slide-equations"]
# ## Top-k pooling in place of the mean
#
# With one class, [equation 1](#image-to-class-distance) divided by the number of patches $m$ is the
# mean cost. That suits a scene, where every patch has a little to say. But a defect that adds
# $\delta$ to ten costs raises the mean by only $10 \delta / m$. A noisier photograph adds a little
# to all $m$ costs, and can easily raise it more.
#
# So sort the costs, $e_{(1)} \ge e_{(2)} \ge \dots$, and take the mean of the $k$ largest as the
# **anomaly score**:
#
# $$
# \operatorname{score}_k = \frac{1}{k} \sum_{j=1}^{k} e_{(j)}.
# $$
#
# With $k = m$ this is equation 1 again. The package takes $k = 3$.
#
# To compare scores without choosing a threshold, we use the **AUROC**, the area under the receiver
# operating characteristic. It is the chance that a random defective image scores higher than a
# random normal one. In percent, 100 is perfect and 50 is guessing.


# %%
def compute_score(costs, k=3):
    return np.sort(costs)[-k:].mean()


scores = {
    "Mean of all patches": [each.mean() for each in costs],
    "Top three patches": [compute_score(each) for each in costs],
}
aurocs = {name: 100 * roc_auc_score(is_defective, scores[name]) for name in scores}

# %% tags=["hide-input"]
fig, axes = plt.subplots(2, figsize=(5, 3.2))
heights = is_defective + np.random.default_rng(0).uniform(-0.25, 0.25, len(costs))
for ax, (name, values) in zip(axes, scores.items()):
    ax.scatter(values, heights, s=14, c=np.where(is_defective, plots.RED, plots.BLUE))
    ax.set_yticks([0, 1], ["normal", "defective"])
    ax.set(title=f"{name}: AUROC {aurocs[name]:.1f}", ylim=(-0.6, 1.6))
axes[-1].set_xlabel("Anomaly score")
display_figure(
    fig,
    "Each dot is a test image. A score is useful as far as the red dots lie to the "
    "right of the blue ones.",
    "Two strips of dots, which show the scores of normal and defective images.",
    source,
)

# %% [markdown] tags=["slide-equations"]
# ## A metric from one class
#
# Normal patches never match exactly: the light shifts, and an edge moves by a pixel. A step in such
# a direction should cost little. To find those directions, match each training image against the
# *other* ones, which is [leave-one-out](#leave-one-out). Let $r_i$ be the residual from training
# patch $i$ to its neighbour, and $S$ the sum of all $r_i r_i^\top$, scaled so that its diagonal
# averages 1.
#
# [Equation 6](#hinge-loss) pulls each image towards its own class, and pushes it from the others.
# With no other class only the pull is left, which is $\operatorname{tr}(M S)$, and $M = 0$
# minimises that. So we put a barrier where the push was, and add a ridge for the directions that a
# few images fail to show:
#
# $$
# \min_{M \succ 0} \; \operatorname{tr}(M S) + \operatorname{tr}(M) - \log \det M.
# $$
#
# This is convex. The derivative of $\log \det M$ is $M^{-1}$, so the gradient $S + I - M^{-1}$
# vanishes at
#
# $$
# M = (S + I)^{-1}.
# $$
#
# That is a [Mahalanobis distance](#mahalanobis-distance) under the covariance of the residuals, and
# it needs no solver. As in the paper, the neighbours stay those of the Euclidean search.
#
# The [weights](#feature-weights) follow in the same way. Let $c_i = r_i^\top M r_i$, with mean
# $\bar c$. The pull on weight $w_i$ with its ridge and barrier is
# $w_i (c_i / \bar c + 1) - \log w_i$, which is least at $w_i = (1 + c_i / \bar c)^{-1}$. Each
# weight rests on one match, so we shrink it towards 1 by taking the fourth root. A patch $f_j$
# whose neighbour is $x_i$ then costs
#
# $$
# e_j = (1 + c_i / \bar c)^{-1/4} \; (f_j - x_i)^\top M \, (f_j - x_i).
# $$
#
# Where normal parts vary anyway, a poor match counts for less. The method `one-class-sift` switches
# the weights off, since they did not raise its AUROC on the development sets below. It also widens
# the patches to 32 pixels.

# %% [markdown]
# Here is all of that in NumPy, beside the package's `OneClass`. We start from its bank, which holds
# the descriptors [as bytes](#scalar-quantization). Near-duplicates share a group, and are left out
# together.

# %%
detector = OneClass(whitening=0, exact=True, grid=1, rotations=1).fit(train_bags)
stored = detector.bank_.views[0]
X, groups = stored.descriptors.astype(float), detector.bank_.group_ids[stored.image_ids]

R = np.empty_like(X)
for group in set(groups):
    own, others = X[groups == group], X[groups != group]
    R[groups == group] = own - others[nearest(own, others)[0]]
S = R.T @ R / np.mean(np.sum(R**2, axis=0))
M = np.linalg.inv(S + np.eye(len(S)))
c = np.sum(R @ M * R, axis=1)
w = (1 + c / c.mean()) ** -0.25

F = detector.bank_.encoder.transform([bag])[0].descriptors
neighbors = nearest(F, X)[0]
e = w[neighbors] * np.sum((F - X[neighbors]) @ M * (F - X[neighbors]), axis=1)
assert np.allclose(e, detector.findings([bag])[0].costs, rtol=0.02)

# %% [markdown]
# ## Spatial restriction or augmentation
#
# A plate that lacks a screw shows bare metal in its place, and the bank is full of bare metal. The
# patch is normal; its position is not. The paper's [spatial restriction](#spatial-restriction) is
# made for this, but it needs parts that lie the same way in every photograph.
#
# So `fit` reduces the training images to 32×32 pixels, and calls them *aligned* if the median
# correlation between two of them exceeds 0.7.
#
# - **Aligned images** get a second score, for which a patch matches only within its cell of a
#   16×16 grid. It has its own metric and weights, and the larger normalised score counts. Any
#   misalignment raises it too, so its threshold is higher: that for a fifth of the false-positive
#   rate below, and at least 1.5 times its median.
# - **Other images** may turn up at any angle, so the bank also gets seven rotated copies of each.
#   This is **data augmentation**. A copy is left out together with its original. `one-class-sift`
#   adds only the half turn, since the other angles lowered its AUROC on the tiles.

# %%
rng = np.random.default_rng(seed)
plates = [draw_plate(rng) for _ in range(8)]
incomplete = draw_plate(rng, missing_screw=1)
plate_maps = {
    grid: explain(make_method("one-class-sift", grid=grid).fit(plates), incomplete)
    for grid in (1, 16)
}

# %% tags=["hide-input", "slide-diagram"]
fig, axes = plt.subplots(1, 2, figsize=(5, 3.6))
for ax, (grid, each) in zip(axes, plate_maps.items()):
    title = f"{grid}×{grid} grid: score {each.finding.strangeness:.1f}"
    plots.draw_image(ax, incomplete, title)
    overlay = plots.draw_heatmap(ax, each.compute_heatmap(), HEATMAP_LIMIT, False)
fig.colorbar(
    overlay, ax=axes, location="bottom", shrink=0.6, extend="max", label="Anomaly score"
)
display_figure(
    fig,
    "A plate without its upper right screw, scored without and with the spatial "
    f"restriction. The threshold is 1, and the colours stop at {HEATMAP_LIMIT:g}.",
    "Two copies of a plate with three screws. In the second, the empty corner is red.",
    f"Live on 8 synthetic plates, seed {seed}.",
)

# %% [markdown]
# (false-positive-rate)=
# ## The threshold and the false-positive rate
#
# With no defects to learn from, we cannot promise a **recall**, the share of defective images that
# are rejected. But we can aim at a **false-positive rate**, the share of normal images that are
# rejected. The parameter is `false_alarms`.
#
# A training image's leave-one-out score stands in for that of a new normal image. The metric has
# seen that image's residuals, though, so these scores come from metrics that are learned on the
# other three quarters of the parts, as in [cross-validation](#cross-validation). For a rate of 5%,
# the **threshold** is the score that 95% of them stay under. From 60 distinct parts on, the package
# finds it by counting. With fewer it fits a normal distribution to the logarithms of the scores,
# and takes Student's prediction bound. One wrong image would ruin a mean and a standard deviation,
# so the fit uses the median and the robust scale $Q_n$ {cite:p}`rousseeuw1993`.
#
# - An image far beyond the threshold for a rate of 0.1% is an **outlier**. Given five parts or
#   more, `fit` names it and keeps it out of the bank, where it would make its own defect normal.
# - Shots of one part that are found to be [near-duplicates](#data-leakage) count once. $N$ parts
#   cannot support a rate under $1 / (N + 1)$, so `fit` announces none lower. With fewer than eight
#   parts the threshold aims at that rate too, since a bound for 5% would pass even large defects.
# - With a single image, its rotated copies are scored against each other. That ranks new images,
#   but it says little about how parts vary, so the threshold is a guess.
#
# The package reports the anomaly score as `strangeness`, on a scale where the median leave-one-out
# score is 0 and the threshold is 1.

# %%
model = make_method("one-class-sift", false_alarms=false_alarms).fit(train_images)
strangeness = -model.score_samples(test_images)
is_rejected = model.predict(test_images) == -1  # scikit-learn's label for an anomaly

# %% tags=["remove-input"]
auroc = 100 * roc_auc_score(is_defective, strangeness)
display_text(
    f"The detector has an AUROC of {auroc:.1f}. It rejects "
    f"{sum(is_rejected[is_defective])} of the {sum(is_defective)} defective images, and "
    f"{sum(is_rejected[~is_defective])} of the {sum(~is_defective)} normal ones. The "
    f"target of {100 * false_alarms:g}% is an average over all the training sets that "
    f"could have been drawn, and one set of {train} images can be well off it."
)

# %% tags=["remove-cell"]
notebook.report_results(
    {
        "AUROC": auroc,
        "Recall": 100 * is_rejected[is_defective].mean(),
        "False-positive rate": 100 * is_rejected[~is_defective].mean(),
    }
)

# %% [markdown]
# Since the score comes from particular patches, the detector can show which.

# %%
defect_map = explain(model, test_images[examples[0]])

# %% tags=["hide-input"]
display_figure(
    defect_map.figure(),
    "A defective image and its anomaly map. Below are its three highest-scoring "
    "patches that do not overlap, each beside its nearest normal patch. A match in a "
    "rotated copy is shown unrotated.",
    "An image with its anomalous region painted red, and three pairs of patches.",
    source,
)

# %% [markdown]
# ## Real parts, against AnomalyDINO
#
# `one-class-deep` replaces SIFT by the tokens of a [pretrained network](#vision-transformer),
# DINOv2-small. It averages layers 7 to 12, at a shorter side of 224 to 448 pixels.
#
# The baseline is **AnomalyDINO** {cite:p}`damm2025`, which we wrote from its description: the same
# network's last layer at a shorter side of 448 pixels, eight rotations, an exhaustive search, and
# the mean of the top 1% of cosine distances. We leave out its foreground masks, which its authors
# switch on by category. So these figures are not its published ones.
#
# | Dataset | Source | Our settings were |
# |---|---|---|
# | `screw` | It appears to be MVTec AD's {cite:p}`bergmann2019`, split anew | chosen here |
# | `solar_cell` | ELPV, by Buerhop-Lutz, Deitsch and others | chosen here |
# | `tiles` | Magnetic tiles {cite:p}`huang2020` | chosen here |
# | `bottle`, `transistor` | MVTec AD | not tuned here |
# | `tire` | MVTec 3D-AD, colour images only | not tuned here |
#
# Our copies, the tiles apart, are JPEG files with a shorter side of at most 448 pixels. Each set is
# tested on one seeded sample of up to 40 normal and 50 defective images, so a difference of two
# points on one set may be chance. There are three draws of training images from a pool of 24:
# disjoint at 8 images, and overlapping by half at 16. Most tiles were photographed about six times,
# and a detector could score well just by recognising a tile. So each normal tile gives one
# photograph, to one side of the split.
#
# The settings were chosen with other draws from the same pools, on the same test images. The three
# *untouched* sets are therefore the fairer test, although the general recipe comes from an earlier
# trial that included them. They are no fair test of `one-class-sift`: we chose its 32-pixel patches
# after 16-pixel ones had done badly on two of those sets.

# %% tags=["hide-input", "slide-result"]
records = read_records(notebook.DATA_DIRECTORY / "results" / "defects.csv")
from_records = notebook.format_record_source("i2cdml reproduce --study defects")
DEEP, SIFT, BASELINE = "one-class-deep", "one-class-sift", defects.BASELINE
SUBSETS = {
    "Mean, development": list(defects.DEVELOPMENT_SETS),
    "Mean, untouched": list(defects.UNTOUCHED_SETS),
    "Mean, all": [*defects.DEVELOPMENT_SETS, *defects.UNTOUCHED_SETS],
}


def tabulate(rows, columns, value="auroc"):
    """Return the mean of `value` by dataset, and over each subset that is complete."""
    means = rows.groupby(["dataset", *columns])[value].mean()
    table = means.unstack(columns).reindex(SUBSETS["Mean, all"])
    for name, members in SUBSETS.items():
        table.loc[name] = table.loc[members].mean(skipna=False)
    return table.rename_axis(index=None)


defaults = records[records.variant == ""]
at_eight = defaults[defaults.shots == 8]
table = tabulate(at_eight, ["method"]).reindex(columns=[BASELINE, DEEP, SIFT])
display_table(
    table, "Image AUROC from 8 normal images: the mean of three draws.", from_records
)
gains = table[DEEP] - table[BASELINE]
by_dataset = gains.drop(list(SUBSETS)).round(1)
display_text(
    f"{DEEP} is ahead of AnomalyDINO on {sum(by_dataset > 0)} of {len(by_dataset)} "
    f"sets, and behind on {sum(by_dataset < 0)}. "
    + " ".join(
        f"Its mean on {name.removeprefix('Mean, ')} sets differs by {gain:+.1f}."
        for name, gain in gains.filter(SUBSETS).items()
    )
    + f" Without a network, {SIFT} has a mean of {table[SIFT]['Mean, all']:.1f}, and is "
    f"under 70 on {sum(table[SIFT][by_dataset.index] < 70)} sets."
)
speed = notebook.load_benchmark("defects")
ratios = [peer / ours for ours, peer in speed["by_dataset"].values()]
display_text(
    f"From file to score, {DEEP} handles {1 / speed['seconds']:.2f} images a second, and "
    f"AnomalyDINO with faiss {1 / speed['peer_seconds']:.2f} ({speed['hardware']}). "
    f"By dataset, the ratio runs from {min(ratios):.1f} to {max(ratios):.1f}. Our "
    "search is faster, and we enlarge no image beyond 224 pixels. "
    + notebook.format_record_source("python -m benchmarks defects")
)

# %% [markdown]
# ### What each idea adds
#
# An **ablation** removes one idea at a time. A negative number means that the detector is worse
# without that idea. The three ideas of the paper are the metric, the weights and the spatial
# restriction.

# %% tags=["hide-input", "slide-result"]
deep_rows = records[(records.method == DEEP) & (records.shots == 8)]
ablation = tabulate(deep_rows, ["variant"]).reindex(columns=["", *defects.ABLATIONS])
mean_cost = tabulate(deep_rows, ["variant"], "mean_cost_auroc")[""]
ablation["mean of all patches"] = mean_cost
changes = ablation.drop(columns="").sub(ablation[""], axis=0).loc[list(SUBSETS)].T
changes.columns = [name.removeprefix("Mean, ").capitalize() for name in SUBSETS]
display_table(
    changes.rename_axis(index=None),
    f"The change in the mean AUROC of {DEEP}, from 8 normal images.",
    from_records,
)
ideas = changes.All[["no metric", "no weights", "no spatial restriction"]]
effects = [
    f"{name.removeprefix('no ')}, {-change:+.1f}" for name, change in ideas.items()
]
display_text(
    f"So over all sets, each of the paper's ideas adds this much: {'; '.join(effects)}. "
    "Changes of a few tenths of a point may be chance."
)
aligned = deep_rows.groupby("dataset").aligned.any()
display_text(
    f"The sets found to be aligned in some draw are {', '.join(aligned.index[aligned])}. "
    "Only those use the spatial restriction, and only unaligned draws use rotations."
)

# %% [markdown]
# ### More images, and the default threshold
#
# An AUROC says nothing about where the threshold falls. Recall and false positives are what a user
# would see. AnomalyDINO sets no threshold.

# %% tags=["hide-input"]
TITLES = {"auroc": "AUROC", "caught": "Recall", "false_alarms": "False positives"}
by_size = pd.DataFrame(
    {
        title: tabulate(defaults, ["method", "shots"], value).loc["Mean, all"]
        for value, title in TITLES.items()
    }
)
display_table(
    by_size.sort_index().rename_axis(["Method", "Images"]),
    "Percentages, as means over all six sets, at a target false-positive rate of 5%.",
    from_records,
)

# %% [markdown]
# ### Localisation
#
# Three sets come with masks of their defects. **Pixel AUROC** asks how well the anomaly map tells
# those pixels from all the others, on 128×128 points of each test image. All three methods' maps
# are interpolated in the same way.

# %% tags=["hide-input"]
display_table(
    tabulate(at_eight, ["method"], "pixel_auroc").dropna(),
    "Pixel AUROC from 8 normal images: the mean of three draws.",
    from_records,
)

# %% [markdown]
# ## On your own parts
#
# ```bash
# i2cdml fit normal_photos -o parts.i2cdml --method one-class-deep
# i2cdml predict parts.i2cdml todays_photos --maps maps
# i2cdml explain parts.i2cdml odd.jpg -o why.png
# i2cdml evaluate mvtec/bottle --method one-class-deep --train 8
# ```
#
# - Photograph different parts, under all the light that you expect. Eight is a start.
# - Once you have a few defective parts, add `--calibrate labelled_photos` to `fit`. It sets the
#   threshold on them, and prints recall against the false-positive rate.
# - `one-class-deep` reduces the shorter side to 448 pixels, and `one-class-sift` to 256. For
#   smaller defects, raise that with `--set resolution=1024`. Large and long images are described in
#   tiles.
# - The bank gets fewer rotated copies once they would take it past 200,000 patches. If a rotated
#   part is itself a defect, add `--set rotations=1`.
# - Two training images with the same defect match each other, so neither is an outlier.
#   `i2cdml inspect` ranks the training images by their scores.
#
# ## Recap
#
# - With one class, a patch's distance to its nearest normal patch gives an anomaly map.
# - The mean cost dilutes a small defect. Top-k pooling does not.
# - Without negatives, the paper's metric is the inverse covariance of the leave-one-out residuals.
# - Spatial restriction finds a normal patch in the wrong place, if the parts are aligned.
# - Leave-one-out scores set the threshold, for a target false-positive rate.
#
# ## Check yourself
#
# :::{dropdown} Why is the mean cost right for telling a kitchen from a coast, but wrong here?
# Nearly every patch of a scene carries some evidence, and averaging cancels their noise. A defect
# leaves all but a few patches as they were, so averaging adds only the noise of the others.
# :::
#
# :::{dropdown} What would the threshold be if each image stayed in the bank while it was scored?
# Zero. Every patch would find itself, and then any new image would be rejected.
# :::
#
# :::{dropdown} Why use the covariance of the residuals, and not that of the descriptors?
# Descriptors vary most between different regions of a part, and the search already accounts for
# that. The residuals show the variation that remains between a normal patch and its best match.
# :::
#
# ## Exercises
#
# **1. On paper.** Take the largest score of $N$ normal images as the threshold. If a new normal
# image's score is drawn like theirs, what is the false-positive rate? How many images give 1%?
#
# :::{dropdown} Solution
# Each of the $N + 1$ scores is equally likely to be the largest, so the new one is with
# probability $1 / (N + 1)$, whatever their distribution. That is 11% for eight images, 5% for 19
# and 1% for 99. With fewer, one has to assume a shape for the distribution.
# :::
#
# **2.** Write `compute_auroc(normal, defective)` for two arrays of scores, from its definition and
# in percent. A tie counts as half.


# %% tags=["solution"]
def compute_auroc(normal, defective):
    differences = defective[:, None] - normal
    return 100 * np.mean((differences > 0) + 0.5 * (differences == 0))


# %% tags=["check"]
checks.require_answers("compute_auroc")
checks.expect_close(
    compute_auroc(np.array([1.0, 2.0, 6.0]), np.array([3.0, 7.0, 8.0])),
    100 * 8 / 9,
    "the AUROC of the defective scores 3, 7, 8 against the normal scores 1, 2, 6",
    "Count the pairs, of all nine, in which the defective score is higher.",
    mistakes={
        "Give it in percent.": 8 / 9,
        "That is the chance that the normal one scores higher.": 100 / 9,
        "Compare every defective score with every normal one, not only with one.": 100,
    },
)
checks.expect_close(
    compute_auroc(np.array([1.0, 2.0, 3.0]), np.array([3.0, 4.0])),
    100 * 5.5 / 6,
    "the AUROC of 3, 4 against 1, 2, 3",
    "There are six pairs here.",
    mistakes={
        "A tie counts as half, not 0.": 500 / 6,
        "A tie counts as half, not 1.": 100,
    },
)
by_k = {k: np.array([compute_score(each, k) for each in costs]) for k in (1, 10, 100)}
results = [
    f"{compute_auroc(values[~is_defective], values[is_defective]):.1f} for k = {k}"
    for k, values in by_k.items()
]
checks.report_success(f"Top-k pooling gives an AUROC of {', '.join(results)}.")

# %% [markdown]
# **3.** Write `score_leave_one_out(images)` for a list of arrays of descriptors. It returns each
# image's `compute_score` against a bank of all the other images, under the Euclidean distance.


# %% tags=["solution"]
def score_leave_one_out(images):
    scores = []
    for index, image in enumerate(images):
        others = np.vstack(images[:index] + images[index + 1 :])
        scores.append(compute_score(nearest(image, others)[1]))
    return np.array(scores)


# %% tags=["check"]
checks.require_answers("score_leave_one_out")
tiny = [np.array([[0.0], [1], [2], [3]]) * size for size in (1, 4, 20)]
checks.expect_close(
    score_leave_one_out(tiny),
    [2, 30, 3152 / 3],
    "the scores of three tiny images",
    "Stack all the other images, and pass the squared distances to `compute_score`.",
    mistakes={
        "Every patch found itself. Leave its image out of the bank.": [0, 0, 0],
        "That is the mean of all patches. Use `compute_score`.": [1.5, 22.5, 788],
    },
)
images = [bag.descriptors for bag in train_bags[:4]]
alone, doubled = score_leave_one_out(images), score_leave_one_out(images + images)
checks.report_success(
    f"The highest score of four training images is {max(alone):.2f}. With each given "
    f"twice it is {max(doubled):.2f}, which is why duplicates are left out together."
)

# %% [markdown]
# ## Further reading
#
# {cite:t}`bergmann2019` introduce MVTec AD, the standard benchmark. PatchCore {cite:p}`roth2022`
# made the memory bank of patches the usual method on it, and AnomalyDINO {cite:p}`damm2025` carries
# that to a few training images.
