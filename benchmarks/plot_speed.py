"""Tabulate and plot the runs that `benchmarks.compare --csv` saved."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.compare import compute_speedups


def format_table(runs: pd.DataFrame) -> str:
    """Format each model's medians over the seeds as Markdown, with the range of its speedup."""
    speedups = compute_speedups(runs)
    sampling_speedups = compute_speedups(runs.assign(seconds=runs.seconds - runs.start_up))
    medians = runs.groupby(["target", "sampler"])[["seconds", "ess"]].median()
    samplers = runs.sampler.unique()
    rows = [["Model", *samplers, "Speedup", "Without start-up"], ["---"] * (len(samplers) + 3)]
    for name, speedup in speedups.iterrows():
        target_medians = medians.loc[name].reindex(samplers).itertuples(index=False)
        cells = [
            "–" if np.isnan(ess) else f"{seconds:.1f} s, {ess:,.0f}"
            for seconds, ess in target_medians
        ]
        range_text = f" ({speedup.min():.1f} to {speedup.max():.1f})" if speedup.count() > 1 else ""
        speedup_cells = (
            f"**{speedup.median():.1f}×**{range_text}",
            f"{sampling_speedups.loc[name].median():.1f}×",
        )
        rows.append([f"`{name}`", *cells, *speedup_cells])
    summaries = {
        "of the medians": [np.log(x.median(axis=1)) for x in (speedups, sampling_speedups)],
        "over all seeds": [np.log(x).mean(axis=1) for x in (speedups, sampling_speedups)],
    }
    for label, log_ratios in summaries.items():
        means = (f"{np.exp(x.mean()):.1f}×" for x in log_ratios)
        rows.append([f"Geometric mean {label}", *[""] * len(samplers), *means])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    """Print the table of each file, and draw a point for each model and seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/speed.png"))
    arguments = parser.parse_args()
    suites = [pd.read_csv(path).dropna(subset=["ess"]) for path in arguments.csv]
    print(*map(format_table, suites), sep="\n\n")
    ratios = pd.concat(map(compute_speedups, suites))
    figure = Figure(figsize=(7, 0.8 + 0.24 * len(ratios)), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(ratios))[::-1]
    for _, seed in ratios.items():
        axes.scatter(seed, positions, color="C0")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="TAHMC's ESS per second, over the better nutpie setting's")
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100) if tick < 1.5 * ratios.max(axis=None)]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(positions, [name.replace("_", " ") for name in ratios.index])
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    figure.savefig(arguments.plot, dpi=130)


if __name__ == "__main__":
    main()
