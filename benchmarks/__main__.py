import argparse
import warnings

import torch

from svdfsod.recipes import default_device

from . import commands, detectors, evaluation, layers
from .timing import measure

GROUPS = {"layers": layers, "detectors": detectors, "evaluation": evaluation, "commands": commands}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--device", default=default_device())
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message="torch.meshgrid")
    print(f"torch {torch.__version__} on {args.device}, {torch.get_num_threads()} threads\n")
    print("| Case | Ours | Baseline | Ratio |\n|---|---|---|---|")
    for group in args.only:
        for case in GROUPS[group].cases(args.device):
            ours, *baseline = measure(case)
            rest = f"{baseline[0]:.3g} s | {baseline[0] / ours:.2f}x" if baseline else " | "
            print(f"| {case.name} | {ours:.3g} s | {rest} |", flush=True)


if __name__ == "__main__":
    main()
