"""Scoring a model and drawing text from it, on the ranks of a job of its own."""

from functools import partial
from typing import Any

from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.config.schema import Config
from launcher.data.corpus import open_held_out
from launcher.data.remote.pins import with_pins
from launcher.inference.answers import write_answers
from launcher.inference.generate import answer_file, generate_from_run
from launcher.parallel.world import World, join_world
from launcher.progress import working
from launcher.tracking.console import logging_to
from launcher.train.benchmarks import score_with_tasks
from launcher.train.building import build_model, fit_mesh, load_weights
from launcher.train.evaluation import evaluate_rows
from launcher.train.vocabulary import fixed_vocab_size
from launcher.train.watchdog import Watchdog


def evaluate(config: Config, eval_dataset: Any = None) -> dict[str, Any]:
    """Score the run at `config.resume`, or with none the model's first weights. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout), logging_to(world):
        if config.resume in ("auto", "never"):
            config, checkpoint, step = with_pins(config, world), None, 0
            with working():
                vocab_size = world.together(partial(fixed_vocab_size, config))
        else:
            checkpoint = find_checkpoint(config.resume, world)
            check_same_model(checkpoint, config)
            vocab_size, step = checkpoint.vocab_size, checkpoint.progress.step
        score = partial(_score_held_out, config, world, checkpoint, vocab_size, eval_dataset)
        if config.eval.tasks:
            return {"step": step, **score_with_tasks(config, checkpoint, vocab_size or 0, world, score)}
        return {"step": step, **score()}


def _score_held_out(
    config: Config, world: World, checkpoint: Checkpoint | None, vocab_size: int | None, dataset: Any
) -> dict[str, Any]:
    held_out = open_held_out(
        config, world, vocab_size, None, dataset, checkpoint.data if checkpoint else None
    )
    begun = checkpoint.as_begun(config) if checkpoint else config
    model = build_model(begun, world, fit_mesh(config, world), vocab_size or 0)
    world.together(partial(load_weights, model, checkpoint))
    return evaluate_rows(model, held_out)


def generate(config: Config, prompt: str, **sampling: Any) -> str:
    """Continue `prompt` with the run or checkpoint at `config.resume`. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout):
        return generate_from_run(config, prompt, **sampling, world=world)


def generate_file(config: Config, prompts: str, out: str | None, **sampling: Any) -> None:
    """As `generate`, for each prompt of a file. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout):
        write_answers(answer_file(config, prompts, **sampling, world=world), out, world)
