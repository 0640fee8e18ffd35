"""A whole run: from a config, through its directory and checkpoints, to a result."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.checkpoint.buffers import BufferState
from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.optimizer import OptimizerState
from launcher.checkpoint.resume import (
    StartingPoint,
    adopt,
    find_checkpoint,
    find_directory,
    find_start,
    locked,
)
from launcher.checkpoint.state import Checkpoint, Progress, TrainState
from launcher.checkpoint.store import Checkpoints
from launcher.checkpoint.tensors import Reader
from launcher.checkpoint.weights import start_weights
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.config.targets import import_callable
from launcher.data.corpus import Corpus, open_corpus, open_held_out
from launcher.data.remote.pins import with_pins
from launcher.inference.generate import generate_from_run
from launcher.modeling.catalog import build_spec
from launcher.modeling.spec import ModelSpec
from launcher.parallel.device import unused_gpu
from launcher.parallel.fsdp import device_memory
from launcher.parallel.mesh import Mesh
from launcher.parallel.precision import compute_dtype
from launcher.parallel.world import World, join_world
from launcher.progress import working
from launcher.storage.lock import RunLock
from launcher.storage.rundir import Result, writing
from launcher.storage.scores import read_scores
from launcher.tracking.console import logging_to
from launcher.tracking.meters import Meter
from launcher.tracking.profiler import Profiler
from launcher.tracking.tracker import Tracker
from launcher.tracking.wandb import CONNECTING_SECONDS
from launcher.train.announce import log_start, log_summary, warn_of_demo_data
from launcher.train.batches import Loader
from launcher.train.callbacks import Callback, as_callback, load_callback
from launcher.train.evaluation import check_held_out, evaluate_rows
from launcher.train.faults import FailureRecorder
from launcher.train.length import describe_length, epoch_rows, with_steps
from launcher.train.loop import Loop, last_step
from launcher.train.model import ShardedModel, shard_model
from launcher.train.schedule import resume_schedule
from launcher.train.spikes import warn_of_past_skips
from launcher.train.step import TrainStep
from launcher.train.stop import Stop
from launcher.train.vocabulary import choose_vocab_size, fixed_vocab_size, warn_of_added_tokens
from launcher.train.watchdog import Watchdog

log = logging.getLogger(__name__)

Build = Callable[[Config, int], ModelSpec]  # from the config and the size of the vocabulary
Datasets = tuple[Any, Any]  # a caller's own to train on and to score, or None for the config's


def fit_mesh(config: Config, world: World) -> MeshShape:
    return config.mesh.fit(world.size, world.per_node)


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


def evaluate(config: Config, eval_dataset: Any = None) -> dict[str, Any]:
    """Score the run at `config.resume`, or with none the model's first weights. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout), logging_to(world):
        if config.resume in ("auto", "never"):
            return _evaluate_published(with_pins(config, world), world)
        checkpoint = find_checkpoint(config.resume, world)
        check_same_model(checkpoint, config)
        held_out = open_held_out(config, world, checkpoint.vocab_size, None, eval_dataset, checkpoint.data)
        model = _build_model(
            checkpoint.as_begun(config), world, fit_mesh(config, world), checkpoint.vocab_size
        )
        world.together(partial(_start_weights, model, checkpoint))
        return {"step": checkpoint.progress.step, **evaluate_rows(model, held_out)}


def _evaluate_published(config: Config, world: World) -> dict[str, Any]:
    with working():
        vocab_size = world.together(partial(fixed_vocab_size, config))
    held_out = open_held_out(config, world, vocab_size)
    model = _build_model(config, world, fit_mesh(config, world), vocab_size or 0)
    world.together(partial(_start_weights, model, None))
    return {"step": 0, **evaluate_rows(model, held_out)}


def generate(config: Config, prompt: str, **sampling: Any) -> str:
    """Continue `prompt` with the run or checkpoint at `config.resume`. Every rank must call it."""
    with join_world(config.run) as world, Watchdog(world, config.run.timeout):
        return generate_from_run(config, prompt, **sampling, world=world)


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
        return result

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
        if start.checkpoint and position:
            self.progress = start.checkpoint.progress
            world.together(partial(self.corpus.train.seek, self.progress.step, position, self.progress.rows))
        check_held_out(config, self.corpus.held_out)
        sizes = self.corpus.sizes
        config = self.config = world.together(partial(with_steps, config, sizes, start.checkpoint))

        vocab_size = world.together(
            partial(choose_vocab_size, config, fixed or self.corpus.vocab_size, start)
        )
        model = _build_model(_as_begun(config, start), world, self.shape, vocab_size, self.build)
        self.shape = model.mesh.shape
        train_step = TrainStep(model, config)
        state = world.together(partial(self._load_state, train_step, start, vocab_size))
        log_start(config, model, start, describe_length(config, sizes))
        if start.checkpoint:
            resume_schedule(config, start.checkpoint, self.progress)
            warn_of_past_skips(config, start.checkpoint)
        elif start.weights and self.datasets[0] is None:
            warn_of_demo_data(config, start.weights)
        world.on_main(partial(warn_of_added_tokens, config, model.spec, start))

        world.on_main(partial(adopt, self.directory, start, config, self.shape.record(), world))
        meter = Meter(world, model.dtype, model.flops.per_token, model.flops.per_score)
        with watchdog.allowing(CONNECTING_SECONDS):
            tracker = Tracker(config, self.directory, meter, self.progress.step, epoch_rows(config, sizes))
            self.tracker = stack.enter_context(tracker)
            world.barrier()  # the other ranks wait here too
        checkpoints = stack.enter_context(Checkpoints(config, self.directory, world))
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
            world.on_main(partial(read_scores, self.directory)),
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
        _start_weights(model, start.checkpoint, start.weights)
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


def _start_weights(
    model: ShardedModel, checkpoint: Checkpoint | None, first: Checkpoint | None = None
) -> None:
    """From a `checkpoint` of this run, or else from the `first` weights, which are another run's."""
    start_weights(model.parameters, model.spec, checkpoint or first, model.buffers(), model.mesh)
    if model.reference:
        model.reference.start(checkpoint)


def _build_model(
    config: Config,
    world: World,
    shape: MeshShape,
    vocab_size: int,
    build: Build = build_spec,
) -> ShardedModel:
    with working():
        spec = world.together(partial(build, config, vocab_size))
    if spec.mixture:
        shape = config.mesh.with_experts(shape, spec.mixture.experts)
    mesh = Mesh(shape, world)
    return world.together(partial(shard_model, spec, config, mesh, device_memory(world)))
