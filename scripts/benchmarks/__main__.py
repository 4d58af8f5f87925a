"""Time fsptorch beside its baselines, one thread each. Exits with 1 if a target is missed."""

import argparse
import os

for variable in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
    os.environ[variable] = "1"  # Read when NumPy and torch are imported.

from scripts.benchmarks.workloads import WORKLOADS  # noqa: E402

parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
names = parser.parse_args().names or list(WORKLOADS)
if unknown := set(names) - set(WORKLOADS):
    parser.error(f"unknown workload: {', '.join(unknown)}")

missed = False
for name in names:
    for row in WORKLOADS[name]():
        print(row, flush=True)
        missed |= not row.reached
raise SystemExit(missed)
