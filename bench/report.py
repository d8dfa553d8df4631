"""Writes pytest-benchmark's results into docs/performance.md, and draws the plot.

    python -m bench.report RESULTS.json [--print]

Each table replaces what stands between its two markers, so a partial run changes only its own.
One that has no markers, such as that for tuning `LOAN_FROM`, is only printed.
"""

import itertools
import json
import re
import statistics
import sys
from pathlib import Path

from zmqdist.base.units import GIB, MIB, format_bytes
from zmqdist.transports import tuning

DOCS = Path(__file__).parents[1] / "docs"
MPIS = ("Open MPI", "MPICH")


def figure(value, unit="s"):
    if unit == "B":
        return format_bytes(int(value))
    if unit == "count":
        return f"{value:,.0f}"
    if unit == "%":
        return f"{value:.1%}"
    scale, name = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{float(f'{value * scale:.3g}'):g} {name}"


def with_faster_mpi(medians):
    """The two MPIs become one column."""
    mpis = [medians[name] for name in MPIS if name in medians]
    others = {name: value for name, value in medians.items() if name not in MPIS}
    return others | {"MPI": min(mpis)} if mpis else others


def against(*pairs):
    """A column for each pair: how many times faster the first is than the second."""

    def ratios(medians):
        return {
            f"{ours} vs {peer}".removeprefix("zmqdist "): medians[peer] / medians[ours]
            for ours, peer in pairs
            if peer in medians
        }

    return ratios


def against_the_fastest(medians):
    peers = [value for name, value in medians.items() if name != "zmqdist"]
    return {"vs the fastest": min(peers) / medians["zmqdist"]} if peers else {}


USUAL_RATIOS = against(*(("zmqdist", peer) for peer in ("MPI", "torch", "DeepSpeed", "oneCCL")))
RATIOS = {
    "everyday": against(("zmqdist", "MPI"), ("tensors", "MPI")),
    "fresh": against(("zmqdist", "MPI"), ("dist.empty", "MPI")),
    "pool": against_the_fastest,
}
WITH_MEANS = ("everyday", "grid", "fresh", "oversubscribed")
UNSHOWN = {  # times that a ratio or the plot gives
    "grid": ("MPI", "gloo", "zmq transport", "copy"),
    "everyday": ("MPI", "tensors"),
    "fresh": ("MPI", "dist.empty"),
    **dict.fromkeys(("others", "oversubscribed", "stencil"), ("MPI",)),
    "bfloat16": ("DeepSpeed", "oneCCL"),
    "rpc": ("torch",),
    "store": ("torch",),
}
BASELINES = {"decoding": "no communication", "ddp": "silent hook", "fsdp": "ordinary buffers"}


def table_of(lines):
    lines = [lines[0], ["---"] + ["--:"] * (len(lines[0]) - 1), *lines[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def overheads(row, baseline):
    """For one workload: a line for each way to run it."""
    medians = row["medians"]
    lines = [[row["row"], "time", f"over {baseline}"]]
    for name, value in medians.items():
        over = "" if name == baseline else f"{value / medians[baseline] - 1:+.0%}"
        lines.append([name, figure(value), over])
    return table_of(lines)


def markdown(rows):
    table = rows[0]["table"]
    if table in BASELINES:
        return overheads(rows[0], BASELINES[table])
    medians = [with_faster_mpi(row["medians"]) for row in rows]
    ratios = list(map(RATIOS.get(table, USUAL_RATIOS), medians))
    hidden = UNSHOWN.get(table, ())
    names = [n for n in dict.fromkeys(itertools.chain(["zmqdist"], *medians)) if n not in hidden]
    peers = list(dict.fromkeys(itertools.chain(*ratios)))
    lines = [["", *names, *peers]]
    for row, values, each in zip(rows, medians, ratios, strict=True):
        if not row.get("is_elsewhere"):
            lines.append(
                [row["row"]]
                + [figure(values[name], row["unit"]) if name in values else "" for name in names]
                + [times(each[peer]) if peer in each else "" for peer in peers]
            )
    if table in WITH_MEANS:
        means = [statistics.geometric_mean(each[peer] for each in ratios) for peer in peers]
        lines.append(
            ["**geometric mean**", *[""] * len(names), *(f"**{times(m)}**" for m in means)]
        )
    return table_of(lines)


def times(ratio):
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:,.0f}x"


def plot(rows):
    from matplotlib.figure import Figure

    picture = Figure(figsize=(12, 4), layout="constrained")
    mailbox = tuning.sizes_for(2, 0, tuning.budget_for(2, 0, GIB)).mailbox
    operations = ("broadcast", "all_gather", "all_reduce")
    for axes, operation in zip(picture.subplots(1, 3, sharey=True), operations, strict=True):
        cells = [row for row in rows if row["operation"] == operation]

        def draw(name, style, label, chosen=cells, axes=axes):
            points = [(row["size"], row["medians"][name] * 1e6) for row in chosen]
            axes.loglog(*zip(*points, strict=True), style, label=label)

        draw("gloo", "C7.-", "gloo")
        draw("zmq transport", "C0.:", "zmqdist: zmq")
        draw("MPICH", "C2.-", "MPICH")
        draw("Open MPI", "C1.-", "Open MPI")
        draw("zmqdist", "C0-", None)
        draw("zmqdist", "C0o", "zmqdist: mailbox", [c for c in cells if c["size"] <= mailbox])
        draw("zmqdist", "C0s", "zmqdist: segment", [c for c in cells if c["size"] > mailbox])
        draw("copy", "k--", "a plain copy")
        ticks = [8, 1024, MIB, 128 * MIB]
        axes.set_xticks(ticks, [format_bytes(tick) for tick in ticks])
        axes.set_title(f"{operation}, 2 ranks")
        axes.grid(alpha=0.3)
    picture.axes[0].set_ylabel("µs for each call (lower is better)")
    picture.legend(*picture.axes[0].get_legend_handles_labels(), loc="outside right center")
    picture.savefig(DOCS / "performance.png", dpi=90)


def main():
    results = json.loads(Path(sys.argv[1]).read_text())
    tables = {}
    for benchmark in results["benchmarks"]:
        tables.setdefault(benchmark["extra_info"]["table"], []).append(benchmark["extra_info"])
    texts = {name: markdown(rows) for name, rows in tables.items()}
    print(*texts.values(), sep="\n\n")
    if "--print" in sys.argv:
        return

    machine = results["machine_info"]
    texts["machine"] = (
        f"{machine['cpu']['brand_raw']}, {machine['cpu']['count']} cores, "
        f"Python {machine['python_version']}."
    )
    page = (DOCS / "performance.md").read_text()
    for name, text in texts.items():
        between = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        page = re.sub(between, lambda _, text=text: text + "\n", page, count=1, flags=re.DOTALL)
    (DOCS / "performance.md").write_text(page)
    if "grid" in tables:
        plot(tables["grid"])


if __name__ == "__main__":
    main()
