"""Tune kgen on the benchmark's cases. This is how the shipped Hopper table is made."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from suite import CASES

from kgen.formats import Format
from kgen.layer import Layer
from kgen.program import HOPPER
from kgen.tuning.search import problems_for, tune


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--budget", type=int, default=300, metavar="SECONDS")
    parser.add_argument("--only", default="", help="a regex on 'suite,scheme,m,n,k'")
    parser.add_argument("-j", "--jobs", type=int)
    args = parser.parse_args()
    cases = [case for case in CASES if re.search(args.only, ",".join(map(str, case)))]
    layers = [(Layer(Format(case.scheme), case.n, case.k, HOPPER), case.m) for case in cases]
    problems = [problem for layer, m in layers for problem in problems_for(layer, m)]
    return tune(list(dict.fromkeys(problems)), args.table, args.budget, args.jobs)


if __name__ == "__main__":
    sys.exit(main())
