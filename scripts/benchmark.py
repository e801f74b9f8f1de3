"""Check that our operators match torch's, then time both and print the speed-ups.

Run this on an idle machine, because any other busy process makes multithreaded timings unstable.
"""

from __future__ import annotations

import argparse
import itertools
import re
from pathlib import Path

import torch

from benchmarks import calls, libraries, regions, report, scaling, startup, warps
from benchmarks.cases import OTHER, Case, all_cases
from benchmarks.timing import GPU_TRAFFIC, Mismatch, Result, compile_kernels, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help="run only the cases that match this regex")
    add("--device", type=torch.device, default=torch.device("cpu"), help="cpu (default) or cuda")
    add("--threads", type=int, default=2, help="the number of CPU threads (default: 2)")
    add("--quick", action="store_true", help="repeat each measurement fewer times")
    add("--rivals", action="store_true", help="also time torch.compile on every fourth main case")
    add("--warps", action="store_true", help="only time warp: in every mode, and against OpenCV")
    add("--seed", type=int, default=1, help="the seed for the random shapes of --warps")
    add(
        "--scaling",
        action="store_true",
        help="also measure call overhead, peak memory, and scaling with batch size and threads",
    )
    add("--libraries", action="store_true", help="only time kornia and MONAI with stn.patch_torch")
    add("--regions", action="store_true", help="only time warp with an index, against roi_align")
    add("--startup", action="store_true", help="only time how long short commands take")
    add("--docs", type=Path, metavar="FOLDER", help="write the tables into this docs folder")
    add(
        "--registration",
        type=Path,
        metavar="DATA",
        help="only benchmark registration, on the data sets in this folder",
    )
    add("--align", type=Path, metavar="DATA", help="only benchmark align, on the same data sets")
    add(
        "--peers",
        "--ants",
        metavar="PYTHON",
        help="for --registration and --align: a Python interpreter with antspyx and pystackreg",
    )
    add(
        "--work",
        type=Path,
        default=Path("outputs/registration"),
        help="for --registration and --align: the folder for the inputs and results",
    )
    options = parser.parse_args()
    if options.registration:
        return _benchmark_registration(options)
    if options.align:
        return _benchmark_alignment(options)
    if options.docs and (options.filter or options.device.type != "cpu"):
        parser.error("--docs needs the CPU results of all cases. Remove the filter and --device.")
    cases = [c for c in all_cases() if re.search(options.filter, f"{c.group} {c.label}")]

    torch.set_num_threads(options.threads)
    machine = report.machine(options.device)
    print(machine, flush=True)
    failed: list[str] = []
    if options.libraries:
        print("", libraries.measure(), sep="\n")
    elif options.startup:
        times = startup.measure(options.threads, 1 if options.quick else 3)
        print("", times, sep="\n")
        if options.docs:
            report.fill_page(options.docs / "performance.md", {"startup": times})
    elif options.regions:
        speed_ups = regions.measure(options.device, 3 if options.quick else 9)
        print("", speed_ups, sep="\n")
        if options.docs:
            report.fill_page(options.docs / "performance.md", {"regions": speed_ups})
    elif options.warps:
        tables, results = _benchmark_warps(options)
        print(*map(report.line, results), "", "\n\n".join(tables.values()), sep="\n")
        if options.docs:
            report.fill_page(options.docs / "performance.md", tables)
    elif options.device.type == "cuda":
        print("", calls.measure(options.device, 9), sep="\n", flush=True)
        print("", regions.measure(options.device, 9), sep="\n", flush=True)
        # Run the less important cases (the group `OTHER`) last, so that the main results are
        # complete even if a time limit stops the benchmark early.
        for main_rows in (True, False):
            chosen = [case for case in cases if (case.group != OTHER) == main_rows]
            for name, traffic in GPU_TRAFFIC.items():
                print(f"\nSizes: {name}", flush=True)
                compile_kernels(chosen, options.device, traffic)
                _benchmark_cases(chosen, options, failed, traffic)
    else:
        options.rivals |= bool(options.docs)
        results = _benchmark_cases(cases, options, failed)
        if options.scaling:
            print("", calls.measure(options.device), scaling.measure(), sep="\n\n")
        if options.docs and not failed:
            report.write_docs(options.docs, machine, results, calls=calls.measure(options.device))
    if failed:
        raise SystemExit(f"These benchmark cases failed: {'; '.join(failed)}")


def _benchmark_warps(options: argparse.Namespace) -> tuple[dict[str, str], list[Result]]:
    rounds = 3 if options.quick else 9
    modes, results = warps.modes(options.seed, rounds)
    tables = {"photographs": warps.photographs(rounds), "fields": warps.fields(rounds)}
    return {"modes": modes, **tables}, results


def _benchmark_registration(options: argparse.Namespace) -> None:
    from benchmarks import registration  # Imported here because it needs nibabel and scipy.

    rows = [row for row in registration.ROWS if re.search(options.filter, row.title)]
    table = registration.measure(options.registration, options.work, options.peers, rows)
    print("", table, sep="\n")
    if options.docs and not options.filter:
        report.fill_page(options.docs / "registration-results.md", {"results": table})


def _benchmark_alignment(options: argparse.Namespace) -> None:
    from benchmarks import alignment  # Imported here because it needs nibabel and scipy.

    table = alignment.measure(options.align, options.work / "align", options.peers, options.filter)
    print(table)
    if options.docs and not options.filter:
        report.fill_page(options.docs / "align-results.md", {"results": table})


def _benchmark_cases(
    cases: list[Case], options: argparse.Namespace, failed: list[str], traffic: int = 0
) -> list[Result]:
    results, rounds = [], 3 if options.quick else 9
    positions = {case.group: itertools.count() for case in cases}
    for case in cases:
        # Time torch.compile on only every fourth case of each group, because compiling a case takes
        # far longer than measuring it.
        compiles = options.rivals and case.group != OTHER and next(positions[case.group]) % 4 == 0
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
