"""The subcommands, such as `eval` and `export`. Each imports what it needs only when it is called."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from launcher.checkpoint.best import at_best
from launcher.common.errors import UsageError
from launcher.common.messages import is_first_rank, reader_may_quit
from launcher.config.hydra.compose import compose_config, load_config, load_stored_config
from launcher.config.hydra.layers import composer_for
from launcher.config.hydra.overrides import names_a_run, split_file
from launcher.config.hydra.run_or_model import check_has_data_to_score, is_run, load_run_or_model
from launcher.config.schema import Config
from launcher.launch.commands import (
    chat_as_rank,
    evaluate_as_rank,
    generate_as_rank,
    generate_file_as_rank,
    verify,
)
from launcher.launch.ranks import on_ranks, placement_of
from launcher.storage.files import location


@dataclass(frozen=True)
class Subcommand:
    """A subcommand's arguments, and the function that runs it.

    `run` gets the parsed arguments, with `overrides` and `config_dir`, and may return an exit status.
    """

    run: Callable[[argparse.Namespace], int | None]
    summary: str
    example: str  # its arguments
    positionals: tuple[str, ...] = ()
    # Flag, default, help. False makes a switch, `list` a flag that repeats, and a type an optional one.
    options: tuple[tuple[str, float | str | type, str], ...] = ()
    overrides: bool = True
    optional: str | None = None  # a positional that `run` finds among the overrides
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # optional or repeated, for argparse

    def flags(self) -> list[str]:
        flags = ["--help", *(flag for flag, _, _ in self.options)]
        if self.overrides:
            flags.append("--config-dir")
        return flags

    def __call__(self, name: str, arguments: list[str]) -> int:
        parser = argparse.ArgumentParser(
            f"python -m launcher {name}",
            description=self.summary,
            epilog=f"example: python -m launcher {name} {self.example}",
        )
        for positional in self.positionals:
            parser.add_argument(positional, metavar=positional.upper())
        for positional, settings in self.arguments.items():
            parser.add_argument(positional, **settings)
        for flag, default, meaning in self.options:
            if default is False:
                parser.add_argument(flag, action="store_true", help=meaning)
            elif default is list:
                parser.add_argument(flag, action="append", default=[], help=meaning)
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
    prompt, overrides = _split_prompt(args.overrides, args.prompts, args.out)
    config = _config_to_sample(args, overrides)
    sampling = _sampling(args) | {"samples": args.samples, "raw": args.raw}
    if prompt is None:
        on_ranks(partial(generate_file_as_rank, prompts=args.prompts, out=args.out, **sampling), config)
        return
    texts = on_ranks(partial(generate_as_rank, prompt=prompt, **sampling), config)
    if is_first_rank():
        for number, text in enumerate(texts, 1):
            print(f"--- sample {number} ---\n{text}" if len(texts) > 1 else text)


def _chat(args: argparse.Namespace) -> None:
    config = _config_to_sample(args, args.overrides)
    if placement_of(config).world > 1:
        raise UsageError("chat runs in one process; for a model that does not fit its GPU, add offload=cpu.")
    on_ranks(partial(chat_as_rank, system=args.system, **_sampling(args)), config)


def _config_to_sample(args: argparse.Namespace, overrides: list[str]) -> Config:
    config = load_run_or_model(args.run_or_model, overrides, args.config_dir)
    return at_best(config) if args.best else config


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(args, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "stop", "seed")
    }


def _export(args: argparse.Namespace) -> None:
    config = load_stored_config(args.run_dir, args.overrides, config_dir=args.config_dir)
    from launcher.exporting.export import export_run

    options = {name: getattr(args, name) for name in ("dtype", "adapter", "best", "average")}
    print(export_run(config, args.out_dir, **options))


def _plan(args: argparse.Namespace) -> None:
    file, overrides = split_file(args.overrides)
    composer = composer_for(args.config_dir, None, file)
    config, stated = compose_config(composer, overrides), set(composer.stated(overrides))
    from launcher.planner.command import plan

    plan(config, stated, [line for line in args.overrides if not line.lstrip("+").startswith("plan.")])


def _verify(args: argparse.Namespace) -> int:
    return verify(load_config(args.overrides, config_dir=args.config_dir))


def _preview(args: argparse.Namespace) -> None:
    from launcher.cli.data import preview

    with reader_may_quit():
        print(preview(args))


def _prepare(args: argparse.Namespace) -> None:
    from launcher.cli.data import prepare

    print(prepare(args))


def _cache(args: argparse.Namespace) -> None:
    from launcher.cli.data import cache

    print(cache(args))


def _report(args: argparse.Namespace) -> None:
    from launcher.tracking.report import write_report

    print(write_report(*map(location, args.dirs), out=args.out and location(args.out)))


def _status(args: argparse.Namespace) -> None:
    from launcher.tracking import status

    runs = status.statuses(location(args.dir))
    with reader_may_quit():
        if args.json:
            print(json.dumps({"version": status.VERSION, "runs": list(map(asdict, runs))}))
        else:
            print(status.status_table(runs) if runs else f"There is no run in {args.dir}.")


def config_to_score(arguments: list[str], config_dir: str | None, *, best: bool = False) -> Config:
    """Return the config for `eval`: a run's, or one whose `model.path` is scored as it is."""
    config = _run_or_model(arguments, config_dir, best)
    is_stated = any(argument.lstrip("+").startswith("train.seq_len=") for argument in arguments)
    if is_stated and not (config.eval.max_length or config.eval.tasks):  # even if it is the default's value
        return replace(config, eval=replace(config.eval, max_length=config.train.seq_len))
    return config


def _run_or_model(arguments: list[str], config_dir: str | None, best: bool) -> Config:
    if arguments and names_a_run(arguments[0]):
        config = load_run_or_model(arguments[0], arguments[1:], config_dir)
    else:
        config = load_config(arguments, config_dir=config_dir)
        if is_run(config) or config.train.init_from:
            raise UsageError("To score a run, name it first: python -m launcher eval RUN_DIR.")
    if best:
        return at_best(config)
    if not (is_run(config) or (config.model.path and config.model.pretrained)):
        raise UsageError(
            "eval scores a RUN_DIR, an export's folder, or the weights of model=hf model.path=NAME."
        )
    check_has_data_to_score(config)
    return config


def _split_prompt(arguments: list[str], file: str | None, out: str | None) -> tuple[str | None, list[str]]:
    """Return the prompt of `generate`, or None if a `file` has the prompts, and the overrides."""
    if file is not None:
        if arguments and names_a_run(arguments[0]):
            raise UsageError(f"{arguments[0]!r} is not key=value; give a PROMPT or --prompts FILE, not both.")
        return None, arguments
    if out is not None:
        raise UsageError("--out is for the answers to --prompts FILE; add that, or leave it out.")
    if not arguments:
        raise UsageError("generate needs a PROMPT after RUN_OR_MODEL, or --prompts FILE.")
    return arguments[0], arguments[1:]


_BEST = ("--best", False, "take the checkpoint with the lowest validation loss")
_SAMPLING = (
    ("--max-tokens", 200, "tokens to generate at most"),
    ("--temperature", 0.8, "0 always takes the likeliest token"),
    ("--top-p", 1.0, "sample from the likeliest tokens that together have this probability"),
    ("--top-k", 0, "sample from this many of the likeliest tokens; 0 means all"),
    ("--stop", list, "a text that ends the answer; may be given more than once"),
    ("--seed", 0, "of the sampling"),
)

SUBCOMMANDS = {
    "preview": Subcommand(
        _preview,
        "show sequences as the model will see them",
        "data=files data.path=chats.jsonl",
        options=(
            ("--count", int, "sequences to show (3, or with --step all of that step's)"),
            ("--step", int, "show this step's sequences, with the file and line of each document"),
            ("--tokens", False, "a line for each token, with its id and its label"),
            ("--json", False, "print one JSON object"),
        ),
        optional="run_dir",
    ),
    "prepare": Subcommand(
        _prepare,
        "tokenise ahead of a run, and print the sequences, tokens and steps of an epoch",
        "data=files data.path=corpus.jsonl",
    ),
    "cache": Subcommand(
        _cache,
        "list what the data cache holds, or prune it",
        "--prune 30",
        options=(("--prune", float, "remove what no run has used for this many days; 0 removes all"),),
    ),
    "plan": Subcommand(
        _plan,
        "list the meshes and settings that fit a cluster, with no GPU",
        "model=llama3_8b plan.world=64 plan.device=h100",
    ),
    "verify": Subcommand(_verify, "check a few steps on a mesh against one plain process", "mesh=hsdp_cp"),
    "eval": Subcommand(
        _eval,
        "score a run or a model on validation data and eval.tasks, as one line of JSON",
        "runs/first --best",
        options=(_BEST,),
        optional="run_dir",
    ),
    "generate": Subcommand(
        _generate,
        "continue a prompt, or each of a file's, with a run, an export or a hub model",
        'runs/first "Once upon a time"',
        ("run_or_model",),
        options=(
            *_SAMPLING,
            ("--samples", 1, "completions of each prompt"),
            ("--raw", False, "continue the text as it is, without the chat template"),
            ("--prompts", str, "in place of PROMPT, a file of them: lines of text, JSON lines or a table"),
            ("--out", str, "a new file for the answers to --prompts, which are otherwise printed"),
            _BEST,
        ),
        optional="prompt",
    ),
    "chat": Subcommand(
        _chat,
        "talk to a run, an export or a hub model, a line at a time",
        "runs/first",
        ("run_or_model",),
        options=(*_SAMPLING, ("--system", str, "the system message"), _BEST),
    ),
    "export": Subcommand(
        _export,
        "write a run's model as a Hugging Face folder",
        "runs/first exported",
        ("run_dir", "out_dir"),
        options=(
            ("--dtype", "fp32", "fp32, bf16 or fp16"),
            ("--adapter", False, "write LoRA as a peft adapter, instead of merged"),
            _BEST,
            ("--average", 1, "take the mean of the weights of this many last checkpoints"),
        ),
    ),
    "status": Subcommand(
        _status,
        "list the runs under a folder or a URL, with how far each has come",
        "runs",
        options=(("--json", False, "print one JSON object"),),
        overrides=False,
        arguments={"dir": {"nargs": "?", "default": ".", "metavar": "DIR"}},
    ),
    "report": Subcommand(
        _report,
        "draw any runs and sweeps on one page",
        "runs/first sweeps/lr --out report.html",
        options=(("--out", str, "the file to write, in place of report.html in the first DIR"),),
        overrides=False,
        arguments={"dirs": {"nargs": "+", "metavar": "DIR"}},
    ),
}
