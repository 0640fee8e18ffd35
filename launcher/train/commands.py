"""What each rank runs for the `eval`, `generate` and `chat` subcommands."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.common.progress import working
from launcher.config.data import DataConfig
from launcher.config.hydra.run_or_model import is_run
from launcher.config.schema import Config
from launcher.data.corpus import open_validation
from launcher.generation.files import output_format, write_answers
from launcher.generation.model import LoadedModel, context_length
from launcher.modeling.build import build_spec, with_model_settings
from launcher.parallel.world import World, join_world
from launcher.tracking.console import logging_to
from launcher.train.agreement import check_agreement
from launcher.train.building import build_model, fit_mesh, load_weights
from launcher.train.evaluation import score_with_tasks, validate
from launcher.train.health import Watchdog
from launcher.train.teacher import open_teacher
from launcher.train.vocabulary import fixed_vocab_size


def evaluate(config: Config, eval_dataset: Any = None) -> dict[str, Any]:
    """Score the run at `config.resume`, or else the model's initial weights. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout), logging_to(world):
        check_agreement(config, world)
        if not is_run(config):
            checkpoint, step = None, 0
            with working():
                config = with_model_settings(config, world)
                vocab_size = world.run_and_sync_errors(partial(fixed_vocab_size, config))
        else:
            checkpoint = find_checkpoint(config.resume, world)
            check_same_model(checkpoint, config)
            vocab_size, step = checkpoint.vocab_size, checkpoint.progress.step
        score = partial(_validate, config, world, checkpoint, vocab_size, eval_dataset)
        if config.eval.tasks:
            return {"step": step, **score_with_tasks(config, checkpoint, vocab_size or 0, world, score)}
        return {"step": step, **score()}


def _validate(
    config: Config, world: World, checkpoint: Checkpoint | None, vocab_size: int | None, dataset: Any
) -> dict[str, Any]:
    with working():
        max_length = world.run_and_sync_errors(partial(_max_length, config, checkpoint, dataset))
    position = checkpoint.data if checkpoint else None
    validation = open_validation(config, world, vocab_size, None, dataset, position, max_length)
    if validation.seq_len != config.train.seq_len:
        config = _with_seq_len(config, validation.seq_len, world.size)
    with working():
        spec = world.run_and_sync_errors(partial(build_spec, config, vocab_size or 0))
    if spec.no_packing_reason and config.data.packing == "auto":  # it would mix the examples of a sequence
        config = replace(config, data=replace(config.data, packing="none"))
        validation = replace(validation, packing="none")
    teacher = open_teacher(config, world)
    model = build_model(config, world, fit_mesh(config, world), vocab_size or 0, lambda *_: spec, teacher)
    world.run_and_sync_errors(partial(load_weights, model, checkpoint))
    return validate(model, validation, checkpoint.progress.step if checkpoint else 0)


def _max_length(config: Config, checkpoint: Checkpoint | None, dataset: Any) -> int | None:
    """Return the length up to which examples are read in full, or None to keep to `train.seq_len`.

    It is None if the user has changed `train.seq_len`, for the prompts of RL, and for a run's own validation
    data, whose loss must equal the one that the run logged.
    """
    before = checkpoint.config if checkpoint else asdict(Config())
    if config.train.seq_len != before["train"]["seq_len"] or config.objective.samples_rollouts:
        return None
    if checkpoint and dataset is None and not config.eval.max_length:
        stored, now = asdict(DataConfig()) | before["data"], asdict(config.data)
        if all(stored[key] == now[key] for key in ("eval_path", "eval_split", "eval_sets")):
            return None
    return context_length(config, is_trained=True, wanted=config.eval.max_length)


def _with_seq_len(config: Config, seq_len: int, ranks: int) -> Config:
    """Return the config for sequences of another length, with about as many tokens in a batch."""
    train = config.train
    batch = min(train.largest_batch, max(ranks, train.largest_batch * train.seq_len // seq_len))
    return replace(
        config, train=replace(train, seq_len=seq_len, global_batch=batch, batch_ramp=[], micro_batch=None)
    )


def generate(config: Config, prompt: str, *, raw: bool = False, **sampling: Any) -> list[str]:
    """Return the samples of the text that follows `prompt`. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout):
        check_agreement(config, world, prompt=prompt, raw=raw, **sampling)
        (group,) = LoadedModel(config, world, raw=raw).sample([prompt], **sampling)
        return [completion.text for completion in group]


def generate_file(
    config: Config, prompts: str, out: str | None, *, raw: bool = False, **sampling: Any
) -> None:
    """Write a continuation of each prompt of a file. Every rank must call it."""
    as_text = output_format(out)
    with join_world(config.run) as world, Watchdog(world, config.run.timeout):
        check_agreement(config, world, raw=raw, **sampling)
        answers = LoadedModel(config, world, raw=raw).answer_file(prompts, **sampling)
        write_answers(as_text(answers), out, world)


def chat(config: Config, system: str | None, **sampling: Any) -> None:
    """Answer each line of the standard input as a user's turn, printing the answer as it is generated."""
    with join_world(config.run) as world:
        model = LoadedModel(config, world)
        if not model.is_chat:
            raise UsageError("This model has no chat template, or was trained without it; use generate.")
        model.with_weights()
        messages = [{"role": "system", "content": system}] if system else []
        seed = sampling.pop("seed")
        for turn, line in enumerate(_turns_of_the_user()):
            messages.append({"role": "user", "content": line})
            answer = ""
            for piece in model.stream(messages, seed=seed + turn, **sampling):
                print(piece, end="", flush=True)
                answer += piece
            print(flush=True)
            messages.append({"role": "assistant", "content": answer})


def _turns_of_the_user() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            if line.strip():
                yield line
