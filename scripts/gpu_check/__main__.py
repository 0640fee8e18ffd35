"""The command line of scripts/gpu-check."""

import argparse
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

STAGES = ("correctness", "speed", "profile", "sampling", "meshes", "tuning")
DEFAULT_STAGES = STAGES[:4]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", description="Check meshlaunch on this machine's GPUs. See docs/cluster.md."
    )
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)} (default: the first four)"
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="CASE", help="run only these cases")
    parser.add_argument("--out", type=Path, default=Path("gpu-reports"), help="the folder of the reports")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit of each stage")
    parser.add_argument("--simulated", action="store_true", help="use simulated GPUs, to test this script")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(STAGES)}")
    return arguments


def restart_on_simulated_gpus() -> None:
    script = Path(__file__).parents[1] / "simulated-gpu"
    arguments = [argument for argument in sys.argv[1:] if argument != "--simulated"]
    os.execv(script, [str(script), sys.executable, "-P", "-m", "scripts.gpu_check", *arguments])


def run_stages(stages: list[str], only: list[str], out: Path, seconds: float) -> int:
    """Run each stage and write its report. Return the exit status."""
    import torch

    from scripts.gpu_check import correctness, kernels, meshes, report, sampling, speed
    from scripts.gpu_check.jobs import Runner

    known = {
        "correctness": (correctness.run, [*correctness.CASES, "resume"]),
        "speed": (speed.run, [*speed.WORKLOADS]),
        "profile": (kernels.run, [*speed.WORKLOADS]),
        "sampling": (sampling.run, [*sampling.WORKLOADS]),
        "meshes": (meshes.run, [*meshes.CASES]),
        "tuning": (speed.run_variants, [*speed.VARIANTS]),
    }
    cases = dict.fromkeys(case for stage in stages for case in known[stage][1])
    if unknown := set(only) - cases.keys():
        print(f"There is no case {min(unknown)}; choose from {', '.join(cases)}.", file=sys.stderr)
        return 2
    if not torch.cuda.is_available():
        print("torch sees no GPU; install a CUDA build on a machine that has one.", file=sys.stderr)
        return 2

    out.mkdir(parents=True, exist_ok=True)
    status = 0
    for stage in stages:
        run, cases = known[stage]
        if only and not set(only) & set(cases):
            continue
        print(f"{stage}:", flush=True)
        start = time.monotonic()
        with TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            findings = run(Runner(Path(folder), seconds, only))
        file = out / f"{stage}{'-'.join(['', *only])}.md"  # a partial run does not replace a whole report
        file.write_text(report.render(stage, findings, time.monotonic() - start))
        print(f"\n{findings.text}\n\nWrote {file}\n", flush=True)
        status = status or int(not findings.passed)
    return status


def main() -> None:
    arguments = parse_arguments()
    if arguments.simulated:
        restart_on_simulated_gpus()
    stages = arguments.stages or list(DEFAULT_STAGES)
    sys.exit(run_stages(stages, arguments.only, arguments.out, 60 * arguments.minutes))


if __name__ == "__main__":
    main()
