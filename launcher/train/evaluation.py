"""Evaluating a model: the validation loss, and the benchmarks of `eval.tasks`."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import Interrupted, LauncherError, UsageError
from launcher.common.progress import working
from launcher.config.schema import Config
from launcher.data.builder import Corpus
from launcher.data.sequences import ValidationData
from launcher.eval.tasks import (
    Scored,
    load_tasks,
    score_predictor,
    score_tasks,
    task_settings,
    tokenizer_for_tasks,
)
from launcher.generation.live import LivePredictor
from launcher.generation.model import context_length
from launcher.modeling.build import build_spec
from launcher.parallel.world import World
from launcher.rollouts.memory import SamplingMemory
from launcher.storage.files import writing
from launcher.storage.results import add_task_record, read_task_records
from launcher.storage.rundir import Result, RunDirectory, locate
from launcher.tracking.metrics import Metrics
from launcher.tracking.tracker import Tracker
from launcher.train.health import Stop
from launcher.train.model import ShardedModel

log = logging.getLogger(__name__)


_BITS_PER_BYTE = "bits_per_byte"


def check_has_validation(config: Config, data: ValidationData | None) -> None:
    """Refuse the keys that depend on the validation loss if there is no validation data."""
    asked = {"eval.patience": config.eval.patience, "checkpointing.keep_best": config.checkpointing.keep_best}
    for key, value in asked.items():
        if value and not data:
            raise UsageError(
                f"{key} uses the validation loss, and there are no validation data; "
                "set data.eval_path, or raise data.eval_fraction."
            )


def validate(
    model: ShardedModel,
    data: ValidationData,
    step: int = 0,
    between_batches: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Return the validation metrics, and under `eval_loss/NAME` those of each named set. Collective."""
    overall, tokens = Metrics(), 0
    named: dict[str, float] = {}
    for name, part, is_counted in data.sets():
        metrics, labelled = model.objective.validate(part, step, between_batches) or _score(
            model, part, between_batches
        )
        if name:
            named |= {f"eval_{metric}/{name}": mean for metric, mean in _means(metrics).items()}
        if is_counted:
            tokens += labelled
            overall.merge(metrics)
    means = _means(overall)
    scores = {"eval_loss": means.pop("loss", 0.0), "eval_tokens": tokens}
    return scores | {f"eval_{name}": mean for name, mean in means.items()} | named


def _means(metrics: Metrics) -> dict[str, float]:
    """Return the means by name, without bits per byte if the bytes are unknown (NaN) or there are none."""
    means = dict(sorted(metrics.means().items()))
    if not metrics.counts.get(_BITS_PER_BYTE, 0) > 0:
        means.pop(_BITS_PER_BYTE, None)
    return means


def _score(
    model: ShardedModel, data: ValidationData, between_batches: Callable[[], None]
) -> tuple[Metrics, int]:
    """Evaluate in global batches. Return the metrics and the number of labelled tokens."""
    batcher, world = model.batcher, model.mesh.world
    metrics, tokens, own_bytes = Metrics(), 0, 0.0
    for first in range(0, len(data), batcher.global_batch):
        if first:
            between_batches()
        own = data.take(range(first + batcher.rows.start, min(first + batcher.rows.stop, len(data))))
        batch = batcher.cut(own, world.host_group)
        model.score(batch, metrics)
        tokens += batch.counts.labelled
        own_bytes += data.scored_bytes(own)
    metrics = metrics.gathered(world)
    if tokens and model.objective.is_log_likelihood:
        # The ranks of a CP, TP or pipeline group take the same sequences, which must count once.
        bytes_by_share = dict(world.all_gather_object((batcher.rows, own_bytes)))
        metrics.add(_BITS_PER_BYTE, metrics.sums["loss"] / math.log(2), sum(bytes_by_share.values()))
    return metrics, tokens


def check_tasks(config: Config, corpus: Corpus, world: World) -> None:
    """Refuse, before training, benchmarks that could not be scored at the end. Collective."""
    if not config.eval.tasks:
        return
    if config.checkpointing.mode == "none":
        raise UsageError("eval.tasks scores the last checkpoint; leave it out, or set checkpointing=async.")
    if corpus.tokenizer is None and not config.model.path:
        raise UsageError("eval.tasks are texts, and this run is given token ids; set data.tokenizer.")
    world.run_and_sync_errors(lambda: world.is_main and load_tasks(config))


def score_at_end(config: Config, result: Result, tracker: Tracker, stop: Stop) -> Result:
    """Score the benchmarks of a completed run, unless that was done before. Collective.

    If a stop is requested meanwhile, the result says so, and the next launch scores them.
    """
    world, run = tracker.world, tracker.directory
    if not config.eval.tasks or result.status != "completed":
        return result
    if world.run_on_rank0(partial(_is_scored, config, run, result.step)):
        return result
    log.info("Scoring %s", ", ".join(config.eval.tasks))

    def stop_if_requested() -> None:
        if stop.agreed(save_failed=False):
            raise Interrupted

    try:
        stop_if_requested()
        checkpoint = find_checkpoint(run.path, world)
        scored = score_tasks(config, checkpoint, checkpoint.vocab_size, world, "training", stop_if_requested)
    except Interrupted:
        return replace(result, status="stopped", reason=stop.agreed(save_failed=False), preempted=True)
    _record(tracker, scored)
    return result


class PeriodicTasks:
    """Scores the benchmarks during training, with the weights as they are and in the run's precision."""

    def __init__(self, config: Config, model: ShardedModel, vocab_size: int, tracker: Tracker) -> None:
        self.config, self.model, self.vocab_size, self.tracker = config, model, vocab_size, tracker
        mesh, world = model.mesh, model.mesh.world
        with working():
            self.tokenizer = world.run_and_sync_errors(partial(tokenizer_for_tasks, config, None))
            spec = world.run_and_sync_errors(partial(build_spec, config, vocab_size))
            context = context_length(config, is_trained=True, wanted=config.eval.max_length)
        teacher = model.teacher.teacher.spec if model.teacher else None
        memory = SamplingMemory.choose(
            config, spec, teacher, mesh.shape, model.dtype, mesh.device.type, model.memory
        )
        stages = mesh.pp.get_group() if mesh.shape.pp > 1 else None
        self.predictor = LivePredictor(spec, context, world, model.dtype, memory.gathers_each_token, stages)

    def score(self, step: int, stop_if_requested: Callable[[], None]) -> None:
        """Score this step, unless an earlier launch has. Collective."""
        config, world = self.config, self.tracker.world
        if world.run_on_rank0(partial(_is_scored, config, self.tracker.directory, step)):
            return
        # They are loaded anew, since a task's choice of solved examples would otherwise change.
        tasks = world.run_and_sync_errors(lambda: load_tasks(config) if world.is_main else None)
        with self.predictor.using(self.model.parameters, self.model.buffers()):
            # Without gathers the ranks make different numbers of passes, so they cannot agree on a stop.
            if self.predictor.gathers or world.size == 1:
                self.predictor.before_pass = stop_if_requested
            scored = score_predictor(
                config, tasks, self.predictor, self.tokenizer, self.vocab_size, step, "training"
            )
        _record(self.tracker, scored)


def _record(tracker: Tracker, scored: Scored) -> None:
    tracker.record_evaluation({"step": scored.record.step, **scored.record.metrics()})
    tracker.world.run_on_rank0(partial(_save_record, tracker.directory, scored))


def score_with_tasks(
    config: Config,
    checkpoint: Checkpoint | None,
    vocab_size: int,
    world: World,
    run_validation: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """Return the scores of the benchmarks and of any validation data, for `eval`. Collective.

    The benchmarks' scores are also saved with the run.
    """
    scored, data = score_tasks(config, checkpoint, vocab_size, world), config.data
    record = scored.record
    if checkpoint:
        try:
            world.run_on_rank0(partial(_save_record_if_in_a_run, checkpoint, scored))
        except LauncherError as error:  # as in another's run, which is only to read
            log.warning("The scores are not kept with the run: %s", error.__cause__ or error)
    elif data.source == "stdlib" and not (data.eval_path or data.eval_sets):
        return record.metrics()
    gc.collect()  # the memory of the tasks' model
    try:
        return run_validation() | record.metrics()
    except UsageError as error:  # a run may have held out nothing, or its data may be gone
        log.warning("Only the tasks are scored. %s", error)
        return record.metrics()


def _is_scored(config: Config, run: RunDirectory, step: int) -> bool:
    wanted = (step, "training", task_settings(config))
    return any((record.step, record.by, record.settings) == wanted for record in read_task_records(run))


def _save_record_if_in_a_run(checkpoint: Checkpoint, scored: Scored) -> None:
    run, _ = locate(checkpoint.path)
    if run.config_file.exists():
        _save_record(run, scored)


def _save_record(run: RunDirectory, scored: Scored) -> None:
    with writing(run.tasks_file):
        add_task_record(run, *scored)
