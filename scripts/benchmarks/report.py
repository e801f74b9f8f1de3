"""Format benchmark results as text, as Markdown tables and as a chart."""

from __future__ import annotations

import csv
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

import stn
from benchmarks.cases import GROUPS, OTHER
from benchmarks.timing import Result
from stn.backends import call_path

_EXTRA_BASELINES = {"compiled": "torch.compile", "copy": "Copy"}


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        hardware = f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads"
    path = call_path(device).name
    return f"{hardware}, backend {stn.backend(device)}, {path} call path, torch {torch.__version__}"


def table(rows: Iterable[Sequence[str]]) -> str:
    """Format `rows` as a Markdown table, with the first row as the header."""
    head, *body = rows
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def _speed_up(seconds: dict[str, float], baseline: str) -> float:
    return seconds[baseline] / seconds["ours"]


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def line(result: Result) -> str:
    words = [f"{result.case.label:62}"]
    for name, each in (("forward", result.forward), ("with backward", result.backward)):
        words.append(
            f"{name} {each['ours'] * 1e3:7.3f} ms {format_ratio(_speed_up(each, 'torch')):>6}"
        )
    words += [
        f"{k} {format_ratio(_speed_up(result.forward, k))}"
        for k in _EXTRA_BASELINES
        if k in result.forward
    ]
    if result.on_gpu:
        words.append("kernels {:.3f} and {:.3f} ms".format(*(t * 1e3 for t in result.on_gpu)))
    if result.determinism:
        words.append(f"determinism {format_ratio(result.determinism)}")
    return "  ".join(words)


def _groups(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups = {name: [r for r in results if r.case.group == name] for name in (*GROUPS, OTHER)}
    return {name: members for name, members in groups.items() if members}


def _mean_speed_up(timings: Iterable[dict[str, float]], baseline: str) -> str:
    ratios = [_speed_up(each, baseline) for each in timings if baseline in each]
    return format_ratio(statistics.geometric_mean(ratios)) if ratios else ""


def _table_without_empty_columns(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as a Markdown table, without the columns that are empty below the header."""
    return table(zip(*(c for c in zip(*rows, strict=True) if any(c[1:])), strict=True))


def _determinism(results: Sequence[Result]) -> str:
    costs = [result.determinism for result in results if result.determinism]
    return format_ratio(max(costs)) if costs else ""


def summary(results: Sequence[Result]) -> str:
    """Return a table of our speed-ups over each baseline, as geometric means per operator.

    For GPU results, the table also has the largest slowdown caused by deterministic mode.
    """
    head = ["Operator", "Forward", "With backward", "Worst case"]
    rows = [[*head, *_EXTRA_BASELINES.values(), "Determinism"]]
    for name, members in _groups(results).items():
        forward, backward = [r.forward for r in members], [r.backward for r in members]
        worst = format_ratio(min(_speed_up(each, "torch") for each in (*forward, *backward)))
        against_torch = [_mean_speed_up(forward, "torch"), _mean_speed_up(backward, "torch")]
        rows.append(
            [name, *against_torch, worst, *(_mean_speed_up(forward, k) for k in _EXTRA_BASELINES)]
        )
        rows[-1].append(_determinism(members))
    return _table_without_empty_columns(rows)


def _write_rows(results: Sequence[Result], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(
            ["call", "forward_ms", "torch", "with_backward_ms", "torch", *_EXTRA_BASELINES]
        )
        for result in results:
            cells = [result.case.label]
            for each in (result.forward, result.backward):
                cells += [f"{each['ours'] * 1e3:.3f}", _mean_speed_up([each], "torch")]
            rows.writerow(
                [*cells, *(_mean_speed_up([result.forward], k) for k in _EXTRA_BASELINES)]
            )


def _chart(results: Sequence[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = _groups(results)
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for shift, name, label in ((-0.2, "forward", "forward"), (0.2, "backward", "with backward")):
        ratios = [[_speed_up(getattr(r, name), "torch") for r in rows] for rows in groups.values()]
        means = [statistics.geometric_mean(group) for group in ratios]
        heights = [i + shift for i in range(len(groups))]
        axes.barh(heights, [mean - 1 for mean in means], 0.38, left=1, label=label, alpha=0.8)
        for height, group in zip(heights, ratios, strict=True):
            axes.plot(group, [height] * len(group), "k.", markersize=3)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 4, 8, 16, 32], ["1x", "2x", "4x", "8x", "16x", "32x"])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed-up over torch. Bars are geometric means, and dots are single cases.")
    axes.set_title(machine, fontsize=10)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def fill_page(page: Path, parts: dict[str, str]) -> None:
    """Replace the text between `<!-- name -->` and `<!-- /name -->` in `page` with parts[name]."""
    text = re.sub(
        rf"(<!-- ({'|'.join(parts)}) -->).*?(<!-- /\2 -->)",
        lambda found: f"{found[1]}\n\n{parts[found[2]]}\n\n{found[3]}",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    page.write_text(text, encoding="utf-8")


def write_docs(folder: Path, machine: str, results: Sequence[Result], **tables: str) -> None:
    parts = {"machine": machine, "summary": summary(results), **tables}
    fill_page(folder / "performance.md", parts)
    _write_rows(results, folder / "performance.csv")
    _chart(results, machine, folder / "images" / "speed.png")
