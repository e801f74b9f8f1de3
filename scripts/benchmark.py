"""Checks our operators against torch's, then times both in turn and prints the speed-ups.

Run it on an idle machine: any other busy process makes timings on several threads jump.
"""

from __future__ import annotations

import argparse
import itertools
import re
from pathlib import Path

import torch

from benchmarks import calls, libraries, report, scaling, warps
from benchmarks.cases import OTHER, Case, all_cases
from benchmarks.timing import GPU_TRAFFIC, Mismatch, Result, compile_kernels, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help="a regular expression that picks rows")
    add("--device", type=torch.device, default=torch.device("cpu"))
    add("--threads", type=int, default=2, help="of the CPU (default: 2)")
    add("--quick", action="store_true", help="fewer repeats")
    add("--rivals", action="store_true", help="also torch.compile, on every fourth main row")
    add("--warps", action="store_true", help="instead warp in every mode, and against OpenCV")
    add("--seed", type=int, default=1, help="of the shapes that --warps draws")
    add("--scaling", action="store_true", help="also tiny calls, memory, batch size and threads")
    add("--libraries", action="store_true", help="instead kornia and MONAI under patch_torch")
    add("--docs", type=Path, metavar="FOLDER", help="writes the tables into the docs")
    add("--registration", type=Path, metavar="DATA", help="instead register these brain scans")
    add("--ants", metavar="PYTHON", help="with --registration: a Python that has antspyx")
    add("--work", type=Path, default=Path("outputs/registration"), help="for that table's files")
    options = parser.parse_args()
    if options.registration:
        return _register(options)
    if options.docs and (options.filter or options.device.type != "cpu"):
        parser.error("--docs measures every row, on the CPU")
    cases = [c for c in all_cases() if re.search(options.filter, f"{c.group} {c.label}")]

    torch.set_num_threads(options.threads)
    machine = report.machine(options.device)
    print(machine, flush=True)
    failed: list[str] = []
    if options.libraries:
        print("", libraries.measure(), sep="\n")
    elif options.warps:
        tables, results = _warps(options)
        print(*map(report.line, results), "", "\n\n".join(tables.values()), sep="\n")
        if options.docs:
            report.fill_page(options.docs / "performance.md", tables)
    elif options.device.type == "cuda":
        print("", calls.measure(options.device, 9), sep="\n", flush=True)
        for main_rows in (True, False):  # what matters most comes first, in case time runs out
            chosen = [case for case in cases if (case.group != OTHER) == main_rows]
            for name, traffic in GPU_TRAFFIC.items():
                print(f"\nSizes: {name}", flush=True)
                compile_kernels(chosen, options.device, traffic)
                _run(chosen, options, failed, traffic)
    else:
        options.rivals |= bool(options.docs)
        results = _run(cases, options, failed)
        if options.scaling:
            print("", calls.measure(options.device), scaling.measure(), sep="\n\n")
        if options.docs and not failed:
            report.write_docs(options.docs, machine, results, calls=calls.measure(options.device))
    if failed:
        raise SystemExit(f"These rows failed: {'; '.join(failed)}")


def _warps(options: argparse.Namespace) -> tuple[dict[str, str], list[Result]]:
    rounds = 3 if options.quick else 9
    modes, results = warps.modes(options.seed, rounds)
    tables = {"photographs": warps.photographs(rounds), "fields": warps.fields(rounds)}
    return {"modes": modes, **tables}, results


def _register(options: argparse.Namespace) -> None:
    from benchmarks import registration  # it needs nibabel and scipy

    rows = [row for row in registration.ROWS if re.search(options.filter, row.title)]
    table = registration.measure(options.registration, options.work, options.ants, rows)
    print("", table, sep="\n")
    if options.docs and not options.filter:
        report.fill_page(options.docs / "registration-results.md", {"results": table})


def _run(
    cases: list[Case], options: argparse.Namespace, failed: list[str], traffic: int = 0
) -> list[Result]:
    results, rounds = [], 3 if options.quick else 9
    places = {case.group: itertools.count() for case in cases}
    for case in cases:
        # Compiling a row takes far longer than timing it.
        compiles = options.rivals and case.group != OTHER and next(places[case.group]) % 4 == 0
        try:
            results.append(measure(case, options.device, rounds, compiles, traffic))
        except (Mismatch, RuntimeError) as error:
            failed.append(case.label)
            print(f"{case.label:62}  FAILED: {error}", flush=True)
        else:
            print(report.line(results[-1]), flush=True)
    if results:
        print("", report.summary(results), sep="\n")
    return results


if __name__ == "__main__":
    main()
