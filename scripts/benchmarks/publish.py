"""Writes a section's tables into docs/benchmarks.md, and draws all its targets as a chart."""

import re

from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.pages import DOCS, with_section

PAGE = DOCS / "benchmarks.md"
_TARGET = re.compile(r"^\| (.+) \| ([\d.,]+) \| ([≥≤]) ([\d.,]+) \| (met|\*\*missed\*\*) \|$", re.M)


def write(section, tables):
    PAGE.write_text(with_section(PAGE, section, tables))
    _draw(_TARGET.findall(PAGE.read_text()))


def _draw(targets):
    bars = {}
    for name, *figures, verdict in targets:
        measured, bound = (float(text.replace(",", "")) for text in figures[::2])
        if measured and bound:
            bars[name] = measured / bound if figures[1] == "≥" else bound / measured, verdict
    figure = Figure(figsize=(10, 0.9 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563eb" if verdict == "met" else "#c62828" for _, verdict in bars.values()]
    axes.barh(list(bars), [margin - 1 for margin, _ in bars.values()], left=1, color=colours)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="margin over the target (1 = just met)", ylim=(len(bars), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    axes.tick_params(labelsize=8, which="both")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rollcluster"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
