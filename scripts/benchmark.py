"""Checks our operators against torch's, then times both in turn and prints the speed-ups.

Run it on an idle machine: any other busy process makes timings on several threads jump.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import torch

from benchmarks import report, scaling
from benchmarks.cases import Case, all_cases
from benchmarks.timing import Result, compile_kernels, measure

# A GPU runs each row twice: as listed, where launching often takes longer than the kernel, and
# with its batch repeated until a forward pass moves this many bytes, far more than any cache holds.
_GPU_TRAFFIC = {"listed": 0, "large": 2**29}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help="a regular expression that picks rows")
    add("--device", type=torch.device, default=torch.device("cpu"))
    add("--threads", type=int, default=2, help="of the CPU (default: 2)")
    add("--quick", action="store_true", help="fewer repeats")
    add("--rivals", action="store_true", help="also torch.compile and OpenCV, on the main rows")
    add("--scaling", action="store_true", help="also tiny calls, memory, batch size and threads")
    add("--docs", type=Path, metavar="FOLDER", help="all of it, written into the docs' pages")
    options = parser.parse_args()
    if options.docs and (options.filter or options.device.type != "cpu"):
        parser.error("--docs measures every row, on the CPU")
    cases = [c for c in all_cases() if re.search(options.filter, f"{c.group} {c.label}")]

    torch.set_num_threads(options.threads)
    machine = report.machine(options.device)
    print(machine, flush=True)
    if options.device.type == "cuda":
        for name, traffic in _GPU_TRAFFIC.items():
            print(f"\nSizes: {name}", flush=True)
            compile_kernels(cases, options.device, traffic)
            _run(cases, options, options.rivals, traffic)
        return
    results = _run(cases, options, options.rivals or bool(options.docs))
    if options.scaling or options.docs:
        print("", scaled := scaling.measure(), sep="\n")
    if options.docs:
        report.write_docs(options.docs, machine, results, scaled)


def _run(
    cases: list[Case], options: argparse.Namespace, rivals: bool, traffic: int = 0
) -> list[Result]:
    results = []
    for case in cases:
        results.append(measure(case, options.device, 3 if options.quick else 9, rivals, traffic))
        print(report.line(results[-1]), flush=True)
    if results:
        print("", report.summary(results, targets=options.device.type == "cpu"), sep="\n")
    return results


if __name__ == "__main__":
    main()
