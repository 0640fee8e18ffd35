"""What each rank runs for the `eval` and `generate` subcommands."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.common.progress import working
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.corpus import open_validation
from launcher.data.remote.repository import with_pins
from launcher.generation.files import output_format, write_answers
from launcher.generation.generate import answer_file, context_length, generate_from_run
from launcher.modeling.build import build_spec, with_adapter_keys, with_untied_head
from launcher.parallel.world import World, join_world
from launcher.tracking.console import logging_to
from launcher.train.agreement import check_agreement
from launcher.train.building import build_model, fit_mesh, load_weights
from launcher.train.evaluation import score_with_tasks, validate
from launcher.train.health import Watchdog
from launcher.train.vocabulary import fixed_vocab_size


def evaluate(config: Config, eval_dataset: Any = None) -> dict[str, Any]:
    """Score the run at `config.resume`, or else the model's initial weights. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout), logging_to(world):
        check_agreement(config, world)
        if config.resume in ("auto", "never"):
            config, checkpoint, step = with_pins(config, world), None, 0
            with working():
                config = world.run_and_sync_errors(
                    partial(with_untied_head, with_adapter_keys(config, world))
                )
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
    model = build_model(config, world, fit_mesh(config, world), vocab_size or 0, lambda *_: spec)
    world.run_and_sync_errors(partial(load_weights, model, checkpoint))
    return validate(model, validation)


def _max_length(config: Config, checkpoint: Checkpoint | None, dataset: Any) -> int | None:
    """Return the length up to which examples are read in full, or None to keep to `train.seq_len`.

    It is None if the user has changed `train.seq_len`, and for a run's own validation data, whose loss must
    equal the one that the run logged.
    """
    before = checkpoint.config if checkpoint else asdict(Config())
    if config.train.seq_len != before["train"]["seq_len"]:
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


def generate(config: Config, prompt: str, **sampling: Any) -> str:
    """Continue `prompt` with the run or checkpoint at `config.resume`. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout):
        check_agreement(config, world, prompt=prompt, **sampling)
        return generate_from_run(config, prompt, **sampling, world=world)


def generate_file(config: Config, prompts: str, out: str | None, **sampling: Any) -> None:
    """Write a continuation of each prompt of a file. Every rank must call it."""
    as_text = output_format(out)
    with join_world(config.run) as world, Watchdog(world, config.run.timeout):
        check_agreement(config, world, **sampling)
        write_answers(as_text(answer_file(config, prompts, **sampling, world=world)), out, world)
