"""Writes pytest-benchmark's results into docs/performance.md, and draws the plot.

    python -m bench.report RESULTS.json [--print]

Each table replaces what stands between its two markers, so a partial run changes only its own.
"""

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


def ratios(medians):
    """How many times faster zmqdist is than each kind of peer."""
    ours = medians["zmqdist"]
    peers = {"MPI": min((medians[name] for name in MPIS if name in medians), default=None)}
    peers |= {k: v for k, v in medians.items() if k not in ("zmqdist", "zmq transport", *MPIS)}
    return {f"vs {name}": value / ours for name, value in peers.items() if value}


def everyday_ratios(medians):
    """Each of zmqdist's three paths against the peer that a user of that path would have."""
    mpi = min(medians[name] for name in MPIS)
    return {
        "numpy vs MPI": mpi / medians["zmqdist"],
        "tensors vs MPI": mpi / medians["tensors"],
        "torch.distributed vs gloo": medians["gloo"] / medians["torch.distributed"],
    }


def shared_ratios(medians):
    mpi = min(medians[name] for name in MPIS)
    return {
        "ordinary vs MPI": mpi / medians["zmqdist"],
        "dist.empty vs MPI": mpi / medians["dist.empty"],
        "dist.empty vs ordinary": medians["zmqdist"] / medians["dist.empty"],
    }


RATIOS = {"everyday": everyday_ratios, "shared": shared_ratios, "fresh": shared_ratios}
BASELINES = {"decoding": "no communication", "ddp": "silent hook"}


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
    names = list(dict.fromkeys(["zmqdist"] + [name for row in rows for name in row["medians"]]))
    table = rows[0]["table"]
    if table in BASELINES:
        return overheads(rows[0], BASELINES[table])
    by_row = [RATIOS.get(table, ratios)(row["medians"]) for row in rows]
    by_row = [{}] * len(rows) if table == "lines" else by_row
    peers = list(dict.fromkeys(peer for each in by_row for peer in each))
    lines = [["", *names, *peers]]
    for row, each in zip(rows, by_row, strict=True):
        medians = row["medians"]
        lines.append(
            [row["row"]]
            + [figure(medians[name], row["unit"]) if name in medians else "" for name in names]
            + [times(each[peer]) if peer in each else "" for peer in peers]
        )
    if table in ("grid", "oversubscribed", *RATIOS):
        means = [statistics.geometric_mean(e[peer] for e in by_row if peer in e) for peer in peers]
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
