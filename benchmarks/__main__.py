"""Measure speed, memory and accuracy, print the results, and write the record that the book reads.

    python -m benchmarks            # everything
    python -m benchmarks exact      # some measures; the others keep their record

It needs the four datasets, git, the `dev` and `deep` extras, and an otherwise idle machine.
"""

import argparse
import json
import os
import pkgutil
from importlib.metadata import version
from pathlib import Path

from benchmarks.tools import call_in_subprocess
from i2cdml._utils.files import open_atomic
from i2cdml.experiments.records import get_hardware
from i2cdml.search.byte_search import INSTRUCTIONS

# Each measure's key in the record, and its function in this package.
MEASURES = {
    "exact": "search:measure_exact",
    "signed": "search:measure_signed",
    "kernels": "search:measure_kernels",
    "approximate": "search:measure_approximate",
    "split": "scale:measure_split",
    "image": "scale:measure_latency",
    "defects": "defects:measure_defects",
    "growth": "scale:measure_growth",
    "large": "scale:measure_large_fit",
    "methods": "scale:measure_methods",
    "incremental": "learning:measure_incremental",
    "sequential": "learning:measure_sequential",
    "shortlist": "learning:measure_shortlist",
    "safety": "learning:measure_safety",
    "bursts": "folders:measure_bursts",
    "strangers": "folders:measure_strangers",
    "suspects": "folders:measure_suspects",
    "chapters": "scale:measure_chapters",
    "update": "release:measure_update",
    "deep": "release:measure_deep_latency",
    "classes": "release:measure_class_scaling",
    "evaluate": "release:measure_evaluate",
    "reproduce": "release:measure_reproduce",
    "book": "release:measure_book",
}
TARGET_PEER_SPEEDUPS = {
    "exact": 4,
    "signed": 4,
    "kernels": 2,
    "approximate": 5,
    "split": 160,
    "image": 4,
    "defects": 2,
}
TARGET_PEAK_GB = 4


def print_peer_table(record):
    """Print each time beside that of an outside peer, then the peak memory of the largest jobs."""
    print(f"\n{'Measure':<12}{'ours, s':>10}{'peer, s':>10}{'ratio':>8}{'target':>8}  hardware")
    for name, target in TARGET_PEER_SPEEDUPS.items():
        if row := record.get(name):
            ratio = row["peer_seconds"] / row["seconds"]
            times = f"{row['seconds']:>10.3f}{row['peer_seconds']:>10.3f}"
            print(f"{name:<12}{times}{ratio:>7.1f}x{target:>7}x  {row['hardware']}")
    jobs = [(record[name]["job"], record[name]) for name in ("split", "image") if name in record]
    for row in record.get("large", {}).get("rows", []):
        jobs.append((f"fit on {row['images']:,} images", row))
    for job, row in jobs:
        print(f"Peak memory, {job}: {row['peak_gb']:.1f} GB (target {TARGET_PEAK_GB})")


def print_release_table(record):
    """Print the `comparisons` of every measure that has some; see `tools.make_comparison`."""
    print(f"\n{'Measure':<64}{'0.3.0':>8}{'now':>8}{'ratio':>8}  target")
    for name in MEASURES:
        for row in record.get(name, {}).get("comparisons", []):
            label, baseline, current = f"{name}: {row['quantity']}", row["baseline"], row["current"]
            if baseline is None:
                values = f"{'':>8}{current:>8.1f}{'':>8}"
            else:
                values = f"{baseline:>8.1f}{current:>8.1f}{baseline / current:>7.1f}x"
            print(f"{label:<64}{values}  {row['target']}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.split("\n")[0])
    parser.add_argument(
        "measures", nargs="*", choices=MEASURES, metavar="MEASURE", help="%(choices)s"
    )
    parser.add_argument("-o", "--output", type=Path, default="data/results/benchmarks.json")
    args = parser.parse_args()
    # faiss's OpenBLAS falls back to a slow kernel on a processor that it does not recognize, which
    # would inflate the ratios. So select the fastest kernel that the host supports.
    if INSTRUCTIONS.startswith("AVX"):
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "512" in INSTRUCTIONS else "Haswell"

    for name in args.measures or MEASURES:
        result = call_in_subprocess(pkgutil.resolve_name(f"benchmarks.{MEASURES[name]}"))
        record = json.loads(args.output.read_text()) if args.output.exists() else {"format": 1}
        record[name] = result | {"hardware": get_hardware(), "version": version("i2cdml")}
        with open_atomic(args.output) as file:
            file.write(json.dumps(record, indent=1).encode() + b"\n")
        print(name, json.dumps(result, indent=1), flush=True)
    print_peer_table(record)
    print_release_table(record)


if __name__ == "__main__":
    main()
