"""The commands other than training. Each imports what it needs when it is called."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from launcher.checkpoint.best import at_best
from launcher.cli.words import config_to_score, split_prompt
from launcher.common.errors import UsageError
from launcher.common.messages import is_first_rank, reader_may_quit
from launcher.config.hydra.compose import Composer, load_config, load_stored_config
from launcher.config.hydra.overrides import split_file
from launcher.launch.ranks import on_ranks
from launcher.launch.training import evaluate_as_rank, generate_as_rank, generate_file_as_rank
from launcher.launch.verification import verify
from launcher.storage.files import location


@dataclass(frozen=True)
class Verb:
    """`run` gets the parsed arguments, with `overrides` and `config_dir`, and may return an exit status."""

    run: Callable[[argparse.Namespace], int | None]
    summary: str
    positionals: tuple[str, ...] = ()
    # Flag, default, help. False makes a switch, and a type makes a flag whose default is None.
    options: tuple[tuple[str, float | str | type, str], ...] = ()
    overrides: bool = True
    optional: str | None = None  # a positional that `run` finds among the overrides

    def usage(self, name: str) -> str:
        words = [name, *map(str.upper, self.positionals)]
        if self.optional:
            words.append(f"[{self.optional.upper()}]")
        if self.overrides:
            words.append("[overrides]")
        return " ".join(words)

    def flags(self) -> list[str]:
        flags = ["--help", *(flag for flag, _, _ in self.options)]
        if self.overrides:
            flags.append("--config-dir")
        return flags

    def __call__(self, name: str, arguments: list[str]) -> int:
        parser = argparse.ArgumentParser(f"python -m launcher {name}", description=self.summary)
        for positional in self.positionals:
            parser.add_argument(positional, metavar=positional.upper())
        for flag, default, meaning in self.options:
            if default is False:
                parser.add_argument(flag, action="store_true", help=meaning)
            elif isinstance(default, type):
                parser.add_argument(flag, type=default, help=meaning)
            else:
                parser.add_argument(
                    flag, type=type(default), default=default, help=f"{meaning} (%(default)s)"
                )
        if self.overrides:
            meaning = "key=value or a YAML file, as for training"
            if self.optional:
                meaning += f"; the first may be {self.optional.upper()}"
            parser.add_argument("overrides", nargs="*", default=[], help=meaning)
            parser.add_argument("--config-dir", "-cd", help="a folder of your own options and recipes")
        parsed = parser.parse_intermixed_args(arguments)
        for flag, _, _ in self.options:
            value = getattr(parsed, flag[2:].replace("-", "_"))
            if isinstance(value, int | float) and not value >= 0:
                raise UsageError(f"{flag} {value} is not valid; it takes 0 or more.")
        return self.run(parsed) or 0


def _eval(args: argparse.Namespace) -> None:
    scores = on_ranks(evaluate_as_rank, config_to_score(args.overrides, args.config_dir, best=args.best))
    if is_first_rank():
        print(json.dumps(scores))


def _generate(args: argparse.Namespace) -> None:
    prompt, overrides = split_prompt(args.overrides, args.prompts, args.out)
    config = load_stored_config(args.run_dir, overrides, config_dir=args.config_dir)
    if args.best:
        config = at_best(config)
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
    if prompt is None:
        on_ranks(partial(generate_file_as_rank, prompts=args.prompts, out=args.out, **sampling), config)
        return
    text = on_ranks(partial(generate_as_rank, prompt=prompt, **sampling), config)
    if is_first_rank():
        print(text)


def _export(args: argparse.Namespace) -> None:
    config = load_stored_config(args.run_dir, args.overrides, config_dir=args.config_dir)
    from launcher.exporting.export import export_run

    form = {name: getattr(args, name) for name in ("dtype", "adapter", "best", "average")}
    print(export_run(config, args.out_dir, **form))


def _plan(args: argparse.Namespace) -> None:
    file, overrides = split_file(args.overrides)
    composer = Composer(args.config_dir, None, file)
    config, stated = composer.load(overrides), composer.stated(overrides)
    from launcher.planner.command import plan

    plan(config, stated, [line for line in args.overrides if not line.lstrip("+").startswith("plan.")])


def _verify(args: argparse.Namespace) -> int:
    return verify(load_config(args.overrides, config_dir=args.config_dir))


def _preview(args: argparse.Namespace) -> None:
    from launcher.cli.preview import preview

    with reader_may_quit():
        print(preview(args))


def _prepare(args: argparse.Namespace) -> None:
    from launcher.cli.prepare import prepare

    print(prepare(args))


def _cache(args: argparse.Namespace) -> None:
    from launcher.cli.prepare import cache

    print(cache(args))


def _report(args: argparse.Namespace) -> None:
    from launcher.tracking.report import write_report

    print(write_report(location(args.dir)))


_BEST = ("--best", False, "take the checkpoint with the lowest held-out loss")

VERBS = {
    "preview": Verb(
        _preview,
        "show rows of data as the model will see them",
        options=(
            ("--count", int, "rows to show (3, or with --step all of that step's)"),
            ("--step", int, "show this step's rows, with the file and line of each document"),
            ("--tokens", False, "a line for each token, with its id and its label"),
            ("--json", False, "print one JSON object"),
        ),
        optional="run_dir",
    ),
    "prepare": Verb(_prepare, "tokenise ahead of a run, and print rows, tokens and steps an epoch"),
    "cache": Verb(
        _cache,
        "list what the data cache holds, or prune it",
        options=(("--prune", float, "remove what no run has used for this many days; 0 removes all"),),
    ),
    "plan": Verb(_plan, "list the meshes and settings that fit a cluster, with no GPU"),
    "verify": Verb(_verify, "check a few steps on a mesh against one plain process"),
    "eval": Verb(
        _eval,
        "score a run or a model on held-out data and eval.tasks, as one line of JSON",
        options=(_BEST,),
        optional="run_dir",
    ),
    "generate": Verb(
        _generate,
        "continue a prompt, or each of a file's, with a run's model",
        ("run_dir",),
        options=(
            ("--max-tokens", 200, "tokens to generate at most"),
            ("--temperature", 0.8, "0 always takes the likeliest token"),
            ("--seed", 0, "of the sampling"),
            ("--prompts", str, "in place of PROMPT, a file of them: lines of text, JSON lines or a table"),
            ("--out", str, "a new file for the answers to --prompts, which are otherwise printed"),
            _BEST,
        ),
        optional="prompt",
    ),
    "export": Verb(
        _export,
        "write a run's model as a Hugging Face folder",
        ("run_dir", "out_dir"),
        options=(
            ("--dtype", "fp32", "fp32, bf16 or fp16"),
            ("--adapter", False, "write LoRA as a peft adapter, instead of merged"),
            _BEST,
            ("--average", 1, "take the mean of the weights of this many last checkpoints"),
        ),
    ),
    "report": Verb(_report, "write DIR/report.html for a run or a sweep", ("dir",), overrides=False),
}
