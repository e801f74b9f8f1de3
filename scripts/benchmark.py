"""Checks our operators against torch's, then times both and prints the speed-ups.

Run it on an idle machine: any other busy process makes timings on several threads jump.
"""

from __future__ import annotations

import argparse
import re
import statistics

import torch
from benchmarks.cases import all_cases
from benchmarks.timing import measure

import stn

p = argparse.ArgumentParser()
p.add_argument("filter", nargs="?", default="")
p.add_argument("--threads", type=int, default=2)
p.add_argument("--rivals", action="store_true")
a = p.parse_args()
torch.set_num_threads(a.threads)
print(stn.backend())
groups = {}
for case in all_cases():
    if re.search(a.filter, case.group + " " + case.label):
        r = measure(case, torch.device("cpu"), 5, a.rivals, False)
        f, b = r.forward, r.backward
        groups.setdefault(case.group, []).append((f["torch"] / f["ours"], b["torch"] / b["ours"]))
        print(f"{case.label:60} {f['ours']*1e3:7.3f} {f['torch']/f['ours']:5.1f}x copy {f['ours']/f['copy']:4.1f} | {b['ours']*1e3:7.3f} {b['torch']/b['ours']:5.1f}x", *[f"{k} {f[k]/f['ours']:.1f}" for k in ("compiled","opencv") if k in f], flush=True)
for g, v in groups.items():
    print(g, *[f"{statistics.geometric_mean(c):.1f}" for c in zip(*v)])
