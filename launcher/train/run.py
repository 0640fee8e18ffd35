"""A whole run: from a config, through its directory and checkpoints, to a result."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.checkpoint.buffers import BufferState
from launcher.checkpoint.optimizer import OptimizerState
from launcher.checkpoint.resume import (
    StartingPoint,
    adopt,
    find_directory,
    find_start,
    locked,
)
from launcher.checkpoint.state import Progress, TrainState
from launcher.checkpoint.store import Checkpoints
from launcher.checkpoint.tensors import Reader
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.config.targets import import_callable
from launcher.data.corpus import open_corpus
from launcher.data.opener import Corpus
from launcher.data.remote.pins import with_pins
from launcher.modeling.catalog import build_spec
from launcher.parallel.device import unused_gpu
from launcher.parallel.precision import compute_dtype
from launcher.parallel.world import World, join_world
from launcher.progress import working
from launcher.storage.lock import RunLock
from launcher.storage.rundir import Result, writing
from launcher.storage.scores import best_steps, scores_by_phase
from launcher.tracking.console import logging_to
from launcher.tracking.meters import Meter
from launcher.tracking.profiler import Profiler
from launcher.tracking.tracker import Tracker
from launcher.tracking.wandb import CONNECTING_SECONDS
from launcher.train.announce import log_start, log_summary, warn_of_demo_data
from launcher.train.batches import Loader
from launcher.train.benchmarks import check_tasks, score_at_end
from launcher.train.building import Build, build_model, fit_mesh, load_weights
from launcher.train.callbacks import Callback, as_callback, load_callback
from launcher.train.evaluation import check_held_out
from launcher.train.faults import FailureRecorder
from launcher.train.finished import evaluate as evaluate  # programs import it from here too
from launcher.train.length import describe_length, epoch_rows, warn_of_few_steps, with_steps
from launcher.train.loop import Loop, last_step
from launcher.train.phases import resume_progress
from launcher.train.schedule import resume_schedule
from launcher.train.spikes import warn_of_past_skips
from launcher.train.step import TrainStep
from launcher.train.stop import Stop
from launcher.train.vocabulary import choose_vocab_size, fixed_vocab_size, warn_of_added_tokens
from launcher.train.watchdog import Watchdog

log = logging.getLogger(__name__)

Datasets = tuple[Any, Any]  # a caller's own to train on and to score, or None for the config's


def run(
    config: Config,
    callbacks: Sequence[Callback] = (),
    choose_mesh: Callable[[Config, World], MeshShape] = fit_mesh,
    build: Build = build_spec,
    datasets: Datasets = (None, None),
) -> Result:
    """Train as one rank of the job that started this process, or alone. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout) as watchdog:
        return _Run(config, world, choose_mesh, build, callbacks, datasets).execute(watchdog)


class _Run:
    def __init__(
        self,
        config: Config,
        world: World,
        choose_mesh: Callable[[Config, World], MeshShape],
        build: Build,
        callbacks: Sequence[Callback],
        datasets: Datasets,
    ) -> None:
        self.choose_mesh, self.build, self.datasets = choose_mesh, build, datasets
        self.shape = fit_mesh(config, world)  # until a planner has seen the pinned model
        compute_dtype(config.precision, world.device)  # refuse it before any data is read
        self.directory = find_directory(config, world)
        self.config = replace(config, run=replace(config.run, dir=str(self.directory.path)))
        self.world, self.callbacks = world, callbacks
        self.progress = Progress()

    def execute(self, watchdog: Watchdog) -> Result:
        config, world = self.config, self.world
        with Stop(world, config.run.time_limit) as stop, ExitStack() as held:
            with watchdog.allowing(config.run.timeout):
                lock = held.enter_context(locked(self.directory, world, config.run.timeout))
            held.enter_context(logging_to(world, self.directory.log_file))
            failures = FailureRecorder(config, self.directory, world, self._reached)
            with watchdog.reporting_to(failures.report_stall), failures:
                result = self._train(stop, watchdog, lock)
                world.on_main(partial(self._record, result))
            self.tracker.finish(result.exit_status)
            log_summary(config, result, world)
        return result

    def _train(self, stop: Stop, watchdog: Watchdog, lock: RunLock) -> Result:
        def prepare_to_leave() -> None:
            lock.announce_release()
            self.corpus.train.give_up()  # on a server that is down, since a grace period is short

        with ExitStack() as stack:
            loop = self._build_loop(stack, stop, watchdog)
            stop.on_request = prepare_to_leave
            result = loop.run()
            loop.loader.close()
            self.corpus.close()
            del loop  # and its model, before the tasks load theirs
            return score_at_end(self.config, result, self.tracker, stop)

    def _build_loop(self, stack: ExitStack, stop: Stop, watchdog: Watchdog) -> Loop:
        config, world = self.config, self.world
        if warning := unused_gpu(config.run.device):
            log.warning("%s", warning)
        with working():
            callbacks = world.together(self._import_user_code)
        start = find_start(config, self.directory, world)
        earlier = (stored.config if stored else None for stored in (start.checkpoint, start.weights))
        config = self.config = with_pins(config, world, *earlier)
        with working():
            self.shape = self.choose_mesh(config, world)
            fixed = world.together(partial(fixed_vocab_size, config))
        position = start.checkpoint.data if start.checkpoint else None
        self.corpus: Corpus = open_corpus(config, world, fixed, *self.datasets, position)
        if start.checkpoint:
            self.progress = start.checkpoint.progress
            self.progress = world.together(partial(resume_progress, config, start.checkpoint, self.corpus))
        check_held_out(config, self.corpus.held_out)
        check_tasks(config, self.corpus, world)
        sizes = self.corpus.sizes
        self.progress.epoch_rows = epoch_rows(config, sizes)
        config = self.config = world.together(partial(with_steps, config, self.progress, start.checkpoint))

        vocab_size = world.together(
            partial(choose_vocab_size, config, fixed or self.corpus.vocab_size, start)
        )
        model = build_model(_as_begun(config, start), world, self.shape, vocab_size, self.build)
        self.shape = model.mesh.shape
        train_step = TrainStep(model, config)
        state = world.together(partial(self._load_state, train_step, start, vocab_size))
        log_start(config, model, start, describe_length(config, sizes, self.progress))
        if start.checkpoint:
            resume_schedule(config, start.checkpoint, self.progress)
            warn_of_past_skips(config, start.checkpoint)
        elif start.weights and self.datasets[0] is None:
            warn_of_demo_data(config, start.weights)
        warn_of_few_steps(config, self.progress)
        world.on_main(partial(warn_of_added_tokens, config, model.spec, start))

        phases = self.progress.phases
        world.on_main(partial(adopt, self.directory, start, config, self.shape.record(), phases, world))
        meter = Meter(world, model.dtype, model.flops.per_token, model.flops.per_score)
        with watchdog.allowing(CONNECTING_SECONDS):
            tracker = Tracker(config, self.directory, meter, self.progress.step)
            self.tracker = stack.enter_context(tracker)
            world.barrier()  # the other ranks wait here too
        *past_scores, scores = world.on_main(partial(scores_by_phase, self.directory))
        kept = [phase.step for phase in phases]
        kept += [step for past in past_scores for step in best_steps(past)[: config.checkpointing.keep_best]]
        checkpoints = stack.enter_context(Checkpoints(config, self.directory, world, kept))
        if config.profile.start:
            profiler = stack.enter_context(
                Profiler(config.profile, self.directory, world, self.progress.step)
            )
            callbacks.append(Callback(lambda loop, result: profiler.after(result.step)))
        loader = Loader(self.corpus.train.batch, model.slicer, last_step(config))
        return Loop(
            config,
            state,
            train_step,
            loader,
            self.corpus.held_out,
            checkpoints,
            self.tracker,
            stop,
            watchdog,
            callbacks,
            scores,
        )

    def _import_user_code(self) -> list[Callback]:
        """Before the data are tokenised, which may take hours. Returns the callbacks."""
        config = self.config
        for group in ("model", "objective", "optim"):
            if target := getattr(config, group).target:
                import_callable(f"{group}.target", target)
        return [*map(load_callback, config.callbacks), *map(as_callback, self.callbacks)]

    def _load_state(self, train_step: TrainStep, start: StartingPoint, vocab_size: int) -> TrainState:
        model, spec, optimizer = train_step.model, train_step.model.spec, train_step.optimizer
        state = TrainState(
            weights=model.trainable,
            frozen={name: p for name, p in model.parameters.items() if name in spec.frozen},
            buffer_state=BufferState(model.buffers),
            optimizer_state=OptimizerState(optimizer.parts, optimizer.given, optimizer.is_custom),
            progress=self.progress,
            data_position=self.corpus.train.position,
            vocab_size=vocab_size,
            chat=self.corpus.chat,
            source=spec.identity,
            moe_rules=spec.mixture.rules if spec.mixture else 2,
            pack_reference=model.reference.pack if model.reference else None,
        )
        load_weights(model, start.checkpoint, start.weights)
        if start.checkpoint:
            state.optimizer_state.load(Reader(start.checkpoint.path), start.checkpoint.optimizer)
        return state

    def _record(self, result: Result) -> None:
        with writing(self.directory.result_file):
            self.directory.write_result(result)

    def _reached(self) -> Result:
        return Result("failed", self.progress.step, self.progress.loss, mesh=self.shape.record())


def _as_begun(config: Config, start: StartingPoint) -> Config:
    """A new run from another's weights takes the newest rules, unless its adapters must match those."""
    if start.checkpoint:
        return start.checkpoint.as_begun(config)
    if start.weights and config.lora.rank:
        return start.weights.as_begun(config)
    return config
