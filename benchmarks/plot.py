"""Plot PSNR against encoding speed, from the output of `benchmarks.quality` on standard input."""

import argparse
import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the image file to write")
    output_path = parser.parse_args().output
    results = {result["name"]: result for result in map(json.loads, sys.stdin)}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    read_ceiling = results.pop("read ceiling")["read_per_second"]
    axes.axvline(read_ceiling, color="gray", linestyle=":")
    axes.text(
        read_ceiling * 0.95,
        0.03,
        "Pillow decoding only",
        color="gray",
        ha="right",
        transform=axes.get_xaxis_transform(),
    )
    for name, result in results.items():
        point = (result["encoded_per_second"], result["psnr"])
        axes.scatter(*point, color="tab:blue" if "psnr_noisy" in result else "tab:orange")
        label = f"{Path(name).name}\n{result['floats']:,} floats"
        axes.annotate(label, point, (0, -24), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xscale="log", xlabel="images encoded per second, on one core", ylabel="PSNR (dB)")
    axes.margins(0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output_path, dpi=120)


if __name__ == "__main__":
    main()
