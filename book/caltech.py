# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Caltech grid sweep
#
# NBNN once did well on Caltech-101 by taking up to 20,000 features from every image. Can learning
# do the same with a few hundred?
#
# The dataset {cite:p}`feifei2004` has 101 classes of objects, and its protocol gives only 15
# training images of each. In this chapter you will
#
# - redraw the paper's Figure 5, a **parameter sweep** of every grid from $1 \times 1$ to
#   $7 \times 7$;
# - look for the cause of the gap between its figures and ours;
# - check that the solver scales as its section 2.4 says;
# - test its suggestion that learning matters most when features are few.

# %% tags=["parameters"]
dataset = "demo"  # any other is computed, and shown in place of the records
train = None  # training images per class for that; None follows the dataset's protocol
test = None  # test images per class, likewise
grids = [1, 2, 3, 4, 5, 6, 7]  # the pyramid adds them all
steps = [32, 16]  # pixels between patches, beside the usual 8
splits = None  # how many to compute; None is one for demo, and five otherwise

# %%
import numpy as np
import pandas as pd

from i2cdml import load_dataset
from i2cdml.experiments import studies
from i2cdml_book import checks, notebook
from i2cdml_book.notebook import (
    METHOD_COLORS,
    display_figure,
    display_interactive,
    display_table,
    display_text,
    format_mean_std,
    format_record_source,
    load_records,
    make_panels,
)

data = load_dataset(dataset)
density_grid = min(grids, key=lambda grid: abs(grid - 5))
configs = studies.make_grid_sweep(tuple(grids))
if dataset != "demo":
    configs += studies.make_density_sweep(tuple(steps), density_grid)
split_count = splits or (1 if dataset == "demo" else 5)
live = notebook.compute_records(data, configs, split_count, train, test)
live_source = (
    f"Live on {notebook.format_dataset_name(data.name)}: {live.train_images.iloc[0]:,} training "
    f"and {live.test_images.iloc[0]:,} test images; splits: {live.seed.nunique()}."
)

caltech = load_records("caltech101")
if dataset == "demo":
    results = pd.concat([caltech, load_records("caltech101", "density")])
    density_grid = 5
    source = "Caltech-101. " + format_record_source("i2cdml reproduce caltech101")
else:
    results, source = live, live_source

# %% [markdown]
# ## Figure 5: accuracy and time against the grid
#
# The methods and the five splits follow [the last chapter's protocol](#evaluation-protocol). A
# split of Caltech-101 has 15 training and 15 test images of each class. We reduce them to 200
# pixels a side, [a choice that we measured](#interpretation-features). We have no data for the
# paper's plot, only the two values that its text gives.

# %% tags=["hide-input", "slide-diagram"]
MARKERS = dict(zip(studies.LEARNERS, "so^"))


def add_plot_columns(records):
    """Add each record's `grid` name and time per test image, and drop "+spm" from its method."""
    seconds = records.search_seconds + records.score_seconds
    return records.assign(
        method=records.method.str.replace("+spm", ""),
        grid=["pyramid" if "," in g else f"{g}×{g}" for g in records.grids],
        milliseconds=1000 * seconds / records.test_images,
    ).reset_index(drop=True)


def summarize_records(records, column):
    """Return mean accuracy, its standard deviation and median time, by method and `column`."""
    summary = records.groupby(["method", column]).agg(
        accuracy=("accuracy", "mean"),
        accuracy_std=("accuracy", "std"),
        milliseconds=("milliseconds", "median"),
    )
    return summary.fillna(0)


def draw_method(axes, method, x, summary, label=None):
    """Draw a method's accuracy and its time, and return the artists."""
    style = {"color": METHOD_COLORS[method], "marker": MARKERS[method], "ms": 4}
    bars = axes[0].errorbar(
        x, summary.accuracy, summary.accuracy_std, label=label, **style
    )
    lines = axes[1].plot(x, summary.milliseconds, label=label, **style)
    return [*bars.get_children(), *lines]


def label_panels(figures, axes, xlabel):
    axes[0].set(xlabel=xlabel, ylabel="Accuracy, %")
    axes[1].set(xlabel=xlabel, ylabel="Time per test image, ms", ylim=0)
    for figure in figures:
        figure.legend(loc="outside lower center", ncols=2)


def draw_sweep(records, published_points, visibility=(True, True, True)):
    order = sorted(set(records.grid), key=lambda grid: (len(grid), grid))
    positions = pd.Series(range(len(order)), order)
    summary = summarize_records(records, "grid")
    figures, axes = make_panels(2, height=3.7)
    artists = []
    for method in studies.LEARNERS:
        rows = summary.loc[method].loc[order]
        singles, pyramid = rows[rows.index != "pyramid"], rows[rows.index == "pyramid"]
        artists.append(
            draw_method(axes, method, positions[singles.index], singles, method)
        )
        artists[-1] += draw_method(axes, method, positions[pyramid.index], pyramid)
    if published_points:
        style = {"marker": "*", "s": 70, "color": "black", "label": "published"}
        axes[0].scatter(
            positions[[*published_points]], published_points.values(), **style
        )
    tick_labels = [grid.partition("×")[0].replace("pyramid", "all") for grid in order]
    for ax in axes:
        ax.set_xticks(positions, tick_labels)
    label_panels(figures, axes, "Grid size (“all” is the pyramid)")
    # Methods are hidden only after drawing, so that the axes and the legend never move.
    for method_artists, is_visible in zip(artists, visibility):
        for artist in method_artists:
            artist.set_visible(is_visible)
    return figures


results = add_plot_columns(results)
sweep = results[results.variant == ""]
published = notebook.load_published().query("dataset == 'caltech101'")
published = dict(zip(["5×5", "pyramid"], published.accuracy))
is_comparable = dataset == "demo" or (
    data.name == "caltech101" and grids == [*range(1, 8)] and not (train or test)
)
display_interactive(
    lambda *visibility: draw_sweep(
        sweep, published if is_comparable else {}, visibility
    ),
    {method: [True, False] for method in studies.LEARNERS},
    "Mean accuracy with one standard deviation over the splits, and the median time to search and "
    f"score ({sweep.hardware.iloc[0]})."
    + (" The stars are the paper's i2cdml+weight." if is_comparable else ""),
    "Two line plots over the grids: the accuracy of three methods, and their time per test image.",
    source,
)


# %% tags=["hide-input"]
def display_unlearned(records):
    """Say for which methods and grids validation chose no learning."""
    flags = records.solver.map(lambda fits: {fit.get("has_learned") for fit in fits})
    for method, group in records[flags == {False}].groupby("method"):
        display_text(
            f"For {method}, validation chose no learning in {len(group)} of "
            f"{(records.method == method).sum()} fits ({', '.join(group.grid.unique())}). Such a "
            "model equals NBNN."
        )


scores = sweep.groupby(["grid", "method"]).accuracy
table = scores.agg(format_mean_std).unstack()[[*studies.LEARNERS]]
display_table(table, "The same accuracies.", source)
means = scores.mean().unstack().round(1)
best_grid = means["i2cdml+weight"].drop("pyramid", errors="ignore").idxmax()
best = means.loc[best_grid]
display_text(
    f"The best single grid for i2cdml+weight is {best_grid}. There NBNN scores {best['nbnn']}, "
    f"metrics give {best['i2cdml']}, and metrics with weights {best['i2cdml+weight']}."
)
display_unlearned(sweep)

# %% [markdown]
# A grid shrinks the search, but not the scoring: each feature is still measured under every class's
# metric. On a very fine grid the search can even grow again, since a feature whose cell is empty
# for some class [searches the whole image](#spatial-restriction). Weights add only one
# multiplication to a match, so one curve of time can hide the other.
#
# (caltech-patch-size)=
# ## The gap to the published accuracy

# %% tags=["remove-input"]
stated = add_plot_columns(caltech).query("method == 'i2cdml+weight'")
stated_means = stated.groupby("grid").accuracy.mean().round(1)
display_text(
    f"With the paper's stated features, our records of Caltech-101 have {stated_means['5×5']} at "
    f"5×5, against the published {published['5×5']}. With the pyramid they have "
    f"{stated_means['pyramid']}, against {published['pyramid']}."
)

# %% [markdown]
# **So we fall short of the paper on Caltech-101.** There are two likely causes. One is our
# [reconstruction of the weights](#feature-weights). The other is a descriptor's **support**, the
# area of the image that it covers. The paper says "16×16 patches", but it does not give the size of
# its images, and SIFT libraries disagree on what a size means: in OpenCV, a size of 16 spans about
# 100 pixels.
#
# To test the second, we keep our way of learning weights, and change only the descriptors. First
# the patches grow. Then each descriptor is centred, scaled to unit length and
# [whitened](#whitening); those rows also keep near-duplicates from matching each other.
# **These runs depart from the paper's stated features**, so they are no reproduction. The changes
# were chosen on a [development split](#evaluation-protocol), and then run on the five reported
# ones. They leave the metrics Euclidean, which is quicker.

# %% tags=["hide-input", "slide-result"]
bridge = add_plot_columns(load_records("caltech101", "bridge"))
variants = [
    each.variant for each in studies.get_experiment("caltech101", "bridge").configs
]
by_split = bridge.pivot(index="seed", columns="variant", values="accuracy")[variants]
variant_grids, gains = bridge.groupby("variant").grid.first(), by_split.diff(axis=1)
rows = {
    variant.capitalize(): {
        "Ours": format_mean_std(by_split[variant]),
        "Gain": None if variant == variants[0] else format_mean_std(gains[variant]),
        "Published": published[variant_grids[variant]],
    }
    for variant in variants
}
display_table(
    pd.DataFrame(rows).T,
    "Accuracy in percent, as mean ± standard deviation over the splits. Each row keeps the "
    "changes above it, and its gain is over the row before. The grid is 5×5 except in the last.",
    "Caltech-101. " + format_record_source("i2cdml reproduce --study bridge"),
)


# %% tags=["hide-input"]
def format_difference(accuracy, reference):
    if accuracy == reference:
        return f"{accuracy}, equal to the published figure"
    side = "over" if accuracy > reference else "under"
    return f"{accuracy}, which is {abs(accuracy - reference):.1f} {side} the published {reference}"


initial, *_, final, pyramid = by_split.mean().round(1)
gap, gain = published["5×5"] - initial, final - initial
if gain >= gap:
    conclusion = "The features alone can account for all of the gap at 5×5"
elif gain > gap / 2:
    conclusion = "The features alone can account for most of the gap at 5×5"
else:
    conclusion = "These changes leave most of the gap at 5×5 unexplained"
display_text(
    f"At 5×5, the changes take us from {initial} to {format_difference(final, published['5×5'])}. "
    f"With a pyramid we reach {format_difference(pyramid, published['pyramid'])}. {conclusion}: "
    f"they add {gain:.1f} points, where {gap:.1f} were missing."
)

# %% [markdown]
# That shows what *could* explain a gap. It does not show what the authors did.
#
# (solver-scaling)=
# ## Does the solver scale?
#
# The paper reports about 60 steps on Caltech-101, with only a small part of its 151,500 triplets
# violated. The [active set](#active-set) is the part that the solver works with.

# %% tags=["hide-input"]
singles = sweep.query("method == 'i2cdml' and grid != 'pyramid'")
triplet_count = (singles.train_images * (singles.per_class.map(len) - 1)).mean()
rows = {}
for grid, group in singles.groupby("grid"):
    history = pd.DataFrame([components[0] for components in group.solver])
    rows[grid] = {
        "Steps": history.number.str[-1].mean(),
        "Violated at first, %": 100 * history.violated.str[0].mean() / triplet_count,
        "Violated at last, %": 100 * history.violated.str[-1].mean() / triplet_count,
        "Active, %": 100 * history.active.map(max).mean() / triplet_count,
    }
display_table(
    pd.DataFrame(rows).T,
    f"The solver of i2cdml, as means over the splits. Shares are of {triplet_count:,.0f} triplets.",
    source,
)

# %% [markdown]
# A run ends after the number of steps that [early stopping](#early-stopping) chose, or sooner, once
# the objective has fallen by 99.5%.
#
# The number of triplets grows with the square of the number of classes, but full metrics leave each
# image only a few rivals. So the active set holds at most 15 classes per image on average: the most
# violated triplets, and then others as those are resolved. The weights are then learned against a
# **shortlist** of each image's 15 nearest classes, its own included. Without full metrics a
# shortlist can cost accuracy, so learning then keeps all the classes. A prediction always considers
# every class.

# %% tags=["hide-input"]
runs = pd.DataFrame(notebook.load_benchmark("shortlist")["rows"])
runs["Split"] = "seed " + runs.seed.astype(str)
runs = runs.rename(columns={"seconds": "Learning, s", "accuracy": "Accuracy, %"})
runs["Shortlist"] = runs["size"].astype(str) + " classes"
display_table(
    runs.set_index(["Split", "Shortlist"])[["Learning, s", "Accuracy, %"]],
    "Metrics and weights on Caltech-101 at 5×5, on development splits. The times leave out "
    "the search. With all 101 classes, the active set is still capped at a gigabyte.",
    format_record_source("python -m benchmarks shortlist"),
)

# %% [markdown]
# ## Sampling density: learning when features are few
#
# The paper suggests that NBNN depends on having very many features, and that learning makes up for
# having few. If so, I2CDML's lead over NBNN should grow as the features dwindle. To test that, we
# lower the density of the [dense sampling](#dense-sampling), by spacing the patches more widely.

# %% tags=["hide-input", "slide-result"]
is_selected = (results.grids == str(density_grid)) & (results.method != "i2cdml+weight")
density = results[is_selected]
spacings = density.settings.str["step"]
feature_counts = density.features_per_image.groupby(spacings).transform("mean")
density = density.assign(features=feature_counts.round().astype(int))
summary = summarize_records(density, "features")
figures, axes = make_panels(2, height=3.4)
for method in ("nbnn", "i2cdml"):
    rows = summary.loc[method]
    draw_method(axes, method, rows.index, rows, method)
for ax in axes:
    ax.set_xscale("log")
    ax.set_xticks(rows.index, rows.index)
    ax.minorticks_off()
label_panels(figures, axes, "Features per image")
display_figure(
    figures,
    f"At {density_grid}×{density_grid}. The lead is the vertical gap between the two curves of "
    "accuracy.",
    "Accuracy and time of NBNN and I2CDML against the number of features per image.",
    source
    + (" With “--study density” for the wider spacings." if dataset == "demo" else ""),
)

# %% tags=["hide-input"]
paired = density.pivot_table("accuracy", ["seed", "features"], "method")
leads = (paired.i2cdml - paired.nbnn).unstack()
trends = leads.iloc[:, 0] - leads.iloc[:, -1]
if len(trends) < 2:
    conclusion = "One split cannot say whether that is a trend."
elif abs(trends.mean()) <= 2 * trends.sem():
    conclusion = "The two ends differ by no more than the noise between splits."
elif trends.mean() > 0:
    conclusion = (
        "So the lead is larger with the fewest features, as the paper suggests."
    )
else:
    conclusion = (
        "So over this range the opposite holds: learning gains more with more features."
    )
descriptions = [f"{format_mean_std(leads[n])} with {n} features" for n in leads]
display_text(f"I2CDML's lead, in points, is {', '.join(descriptions)}. {conclusion}")

# %% [markdown]
# On Caltech-101 this range lies below the paper's thousand features, and says nothing of what
# happens at 20,000. With very few features, some cells are also empty, so the grid does less.
#
# ## The live run
#
# The code that made the records has also run for this page, on its `dataset`, `train` and `test`
# parameters. Like the records, it searches large cells [approximately](#inverted-file-index).

# %% tags=["remove-input"]
live_sweep = add_plot_columns(live[live.variant == ""])
test_count = live.test_images.iloc[0]
standard_error = notebook.compute_standard_error(live_sweep.accuracy.mean(), test_count)
display_figure(
    draw_sweep(live_sweep, {}),
    f"The same sweep. A split has {test_count:,} test images, so each accuracy has a standard "
    f"error of about {standard_error:.1f} points.",
    "Two line plots over the grids, for the live dataset.",
    live_source,
)
display_unlearned(live_sweep)

# %% tags=["remove-cell"]
all_grids = live_sweep[live_sweep.grids == ",".join(map(str, grids))]
notebook.report_results(
    {
        f"{method} accuracy, all grids": all_grids[
            all_grids.method == method
        ].accuracy.mean()
        for method in studies.LEARNERS
    }
)

# %% [markdown]
# ## Recap
#
# In our records of Caltech-101:
#
# - a grid raises the accuracy and cuts the search, and metrics and weights each add more;
# - with the paper's stated features we fall short of its figures, and a separate table measures
#   what descriptors of a larger support change;
# - the solver needs a few dozen steps at most, and a bounded active set, even with 101 classes.
#
# ## Check yourself
#
# :::{dropdown} Why should a grid help more on Caltech-101 than on holiday snapshots?
# Caltech's objects are centred and mostly face one way, so their parts fall in the same cells. A
# regularity of that kind is called **dataset bias**.
# :::
#
# :::{dropdown} Why can no grid bring I2CDML's time per image near zero?
# A grid shrinks the search, but each feature is still measured under every class's metric.
# :::
#
# :::{dropdown} Suppose learning gains less with 30 features than with 400. Is the paper refuted?
# Only over that range. The paper compares up to 1,000 features with about 20,000, and the gain
# might rise and then fall again.
# :::
#
# ## Exercises
#
# **1. On paper.** Where does 151,500 come from? Each pair of a training image and a class has a
# symmetric $128 \times 128$ Gram matrix $S_{ic}$. How many gigabytes would they all take, as
# triangles of 4-byte numbers?
#
# :::{dropdown} Solution
# Each of the $101 \cdot 15 = 1{,}515$ images has 100 wrong classes. There are $1{,}515 \cdot 101$
# pairs of 8,256 numbers, which is 5.05 GB.
# :::
#
# **2.** An exact search on a grid $g$ should take a time in proportion to $g^{-2}$. Write
# `fit_exponent(sizes, seconds)`, which fits the **power law** $a\,g^b$ to the times by a straight
# line through their logarithms, and returns $b$. Why might the recorded times give a value nearer
# to zero?


# %% tags=["solution"]
def fit_exponent(sizes, seconds):
    # Approximate search already skips most of a large cell, each match has a fixed cost,
    # and a feature whose cell is empty searches the whole image.
    slope, _ = np.polyfit(np.log(sizes), np.log(seconds), 1)
    return slope


# %% tags=["check"]
checks.require_answers("fit_exponent")
sizes = np.array([1.0, 2, 4, 5])
for exponent in (-2, -0.5):
    seconds = 30 * sizes**exponent
    semilog_slope, _ = np.polyfit(sizes, np.log(seconds), 1)
    checks.expect_close(
        fit_exponent(sizes, seconds),
        exponent,
        f"the exponent of 30 g^{exponent}",
        "Fit log(seconds) = log(a) + b log(g), and return the slope b.",
        mistakes={
            "That is the intercept, log(a).": np.log(30),
            "Take the logarithm of the sizes too.": semilog_slope,
            "The sizes are x, and the times are y.": 1 / exponent,
        },
    )
nbnn = add_plot_columns(caltech).query("method == 'nbnn' and grid != 'pyramid'")
exponent = fit_exponent(nbnn.grids.to_numpy(float), nbnn.search_seconds.to_numpy())
checks.report_success(
    f"The search times in the records of Caltech-101 give {exponent:.1f}."
)

# %% [markdown]
# **3.** Which classes gain most from learning? A record's `per_class` is a dictionary from each
# class to its accuracy. `before` and `after` are lists of those, with one for each split. Write
# `compute_class_gains(before, after)`, which returns each class's mean gain, as a dictionary or a
# Series.


# %% tags=["solution"]
def compute_class_gains(before, after):
    return pd.DataFrame(after).mean() - pd.DataFrame(before).mean()


# %% tags=["check"]
checks.require_answers("compute_class_gains")
old = [{"ant": 20, "lotus": 60, "watch": 50}, {"ant": 40, "lotus": 80, "watch": 50}]
new = [{"ant": 50, "lotus": 60, "watch": 50}, {"ant": 50, "lotus": 70, "watch": 60}]
actual = pd.Series(compute_class_gains(old, new))
checks.expect(
    set(actual.index) == set(old[0]),
    "Expected one value under each class's name. Average over the splits, not the classes.",
)
checks.expect_close(
    actual.sort_index(),
    [20, -5, 5],
    "the gains of ant, lotus and watch in a toy of two splits",
    "Average each class over the splits, and subtract.",
    mistakes={
        "Subtract `before` from `after`.": [-20, 5, -5],
        "That is the first split alone.": [30, 0, 0],
    },
)
per_class = caltech[caltech.grids == "5"].groupby("method").per_class.agg(list)
ranked = pd.Series(compute_class_gains(per_class["nbnn"], per_class["i2cdml+weight"]))
checks.report_success(
    f"On Caltech-101 at 5×5, {ranked.idxmax()} changes by {ranked.max():+.0f} points from nbnn "
    f"to i2cdml+weight, and {ranked.idxmin()} by {ranked.min():+.0f}."
)

# %% [markdown]
# ## Further reading
#
# {cite:t}`boiman2008` report NBNN on Caltech-101 with very dense features, the result that the
# paper sets out to match at a lower cost. {cite:t}`chatfield2011` show on the same dataset that
# details such as the sampling density can matter as much as the method. {cite:t}`torralba2011`
# measure dataset bias: a classifier that is trained on Caltech-101 does much worse on the same
# objects in other collections.
