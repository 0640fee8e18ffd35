"""One launch of a run: claiming its directory, building the loop, running it and recording the result."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from launcher.batching.source import BatchSource
from launcher.checkpoint.changes import with_first_launch_values
from launcher.checkpoint.components import BufferState, CallbackStates, OptimizerState
from launcher.checkpoint.fingerprints import training_code
from launcher.checkpoint.resume import (
    StartingPoint,
    find_directory,
    find_start,
    locked,
)
from launcher.checkpoint.starts import Launch, adopt, final_steps
from launcher.checkpoint.state import NamedState, Progress, TrainState
from launcher.checkpoint.store import Checkpoints
from launcher.checkpoint.tensors import Reader
from launcher.common.messages import is_first_local_rank
from launcher.common.progress import working
from launcher.config.keys import traits
from launcher.config.mesh import MeshShape
from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.config.step import DISTILL_KEYS, GRPO_KEYS
from launcher.config.stored import remember_destinations
from launcher.config.targets import import_callable
from launcher.data.builder import Corpus
from launcher.data.cache import digest
from launcher.data.corpus import open_corpus, with_batch
from launcher.data.remote.repository import with_pins
from launcher.modeling.build import Build, build_spec, with_adapter_keys, with_untied_head
from launcher.modeling.spec import ModelSpec
from launcher.objectives.teacher import Teacher, about_teacher
from launcher.optim.schedule import resume_schedule
from launcher.parallel.device import unused_gpu
from launcher.parallel.precision import compute_dtype
from launcher.parallel.world import World, join_world
from launcher.storage.files import writing
from launcher.storage.lock import RunLock
from launcher.storage.results import Scores, best_steps, ranking_starts, scores_by_ranking
from launcher.storage.rundir import Result, keep_inputs, removed_if_refused
from launcher.tracking.clock import EVALUATING, Clock
from launcher.tracking.console import logging_to
from launcher.tracking.performance import Meter, Profiler
from launcher.tracking.sinks import CONNECTING_SECONDS
from launcher.tracking.tracker import Tracker, check_loggers
from launcher.train.agreement import check_agreement, check_visible
from launcher.train.announce import log_start, log_summary
from launcher.train.building import build_model, fit_mesh, load_weights
from launcher.train.callbacks import Callback, as_callback, load_callback, stateful
from launcher.train.evaluation import PeriodicTasks, check_has_validation, check_tasks, score_at_end
from launcher.train.faults import FailureRecorder
from launcher.train.finished_runs import check_changes, is_idle
from launcher.train.health import Stop, Watchdog
from launcher.train.init_from import begin_stage, check_has_data, describe_stage
from launcher.train.inputs import read_inputs
from launcher.train.length import describe_length, epoch_rows, resume_progress, warn_of_few_steps, with_steps
from launcher.train.loop import Loop, last_step
from launcher.train.lora_tokens import with_token_ids
from launcher.train.step import TrainStep, check_past_skips
from launcher.train.teacher import open_teacher
from launcher.train.vocabulary import choose_vocab_size, fixed_vocab_size, warn_of_added_tokens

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
    """The state of a launch. Its `config` is completed as the model and the data become known."""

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
        self.clock = Clock()
        check_agreement(config, world)
        world.run_on_rank0(partial(check_loggers, config))
        self.shape = fit_mesh(config, world)  # until a planner has seen the pinned model
        compute_dtype(config.precision, world.device)  # refuse it before any data is read
        self.directory = find_directory(config, world)
        self.config = replace(config, run=replace(config.run, dir=str(self.directory.path)))
        self.world, self.callbacks = world, callbacks
        self.progress = Progress()
        self.is_data_open = False
        self.batches: BatchSource | None = None
        self.unchanged: Result | None = None  # the stored result, if this launch has no step to take

    def execute(self, watchdog: Watchdog) -> Result:
        """Lock the run directory, train, and record the result or the failure. Collective."""
        config, world = self.config, self.world
        with Stop(world, config.run.time_limit) as stop, ExitStack() as resources:
            if world.is_main:
                resources.enter_context(removed_if_refused(self.directory))
            with watchdog.allowing(config.run.timeout):
                lock = resources.enter_context(locked(self.directory, world, config.run.timeout))
            check_visible(self.directory.path, world)
            log_file = resources.enter_context(logging_to(world, self.directory.log_file))
            self.failures = FailureRecorder(config, self.directory, world, self._reached, log_file)
            with watchdog.reporting_to(self.failures.report_stall), self.failures:
                result = self._train(stop, watchdog, lock)
                world.run_on_rank0(partial(self._record, result))
            self.tracker.finish(result.exit_status)
            log_summary(self.config, result, world, self.clock.seconds())
        return result

    def _train(self, stop: Stop, watchdog: Watchdog, lock: RunLock) -> Result:
        def prepare_to_leave() -> None:
            lock.announce_release()
            self.corpus.train.give_up()  # on a server that is down, since a grace period is short

        with ExitStack() as stack:
            with self._closing_data():
                loop = self._build_loop(stack, stop, watchdog)
                stop.on_request = prepare_to_leave
                result = loop.run()
            del loop  # and its model, before the tasks load theirs
            self.clock.switch(EVALUATING)
            return score_at_end(self.config, result, self.tracker, stop)

    @contextmanager
    def _closing_data(self) -> Iterator[None]:
        """Close the batch source and the data, as far as they were opened, however this block ends."""
        wait = self.world.size == 1
        try:
            yield
            wait = True
        finally:
            batches, self.batches = self.batches, None
            if self.is_data_open:
                self.corpus.train.give_up()
                if batches:
                    batches.close(self.corpus.close, wait=wait)
                else:
                    self.corpus.close()

    def _build_loop(self, stack: ExitStack, stop: Stop, watchdog: Watchdog) -> Loop:
        """Prepare everything that the loop needs, and complete `self.config` on the way. Collective."""
        world = self.world
        if warning := unused_gpu(self.config.run.device):
            log.warning("%s", warning)
        with working():
            callbacks = world.run_and_sync_errors(self._import_user_code)
        start = self._find_start()
        with working():
            self.config = with_adapter_keys(self.config, world)
            self.shape = self.choose_mesh(self.config, world)
            fixed = world.run_and_sync_errors(partial(fixed_vocab_size, self.config))
        teacher = self._open_teacher()
        self._prepare_data(start, fixed)
        validation = self._validation_hash(start)
        world.run_on_rank0(partial(check_changes, self.config, start, validation))
        vocab_size = self._settle_vocabulary(start, fixed or self.corpus.vocab_size)

        model = build_model(self.config, world, self.shape, vocab_size, self.build, teacher)
        self.shape = model.mesh.shape
        train_step = TrainStep(model, self.config)
        config = self.config = replace(self.config, optim=train_step.config.optim)
        batches = self.batches = model.objective.batch_source(self.corpus.train, model, last_step(config))
        state = world.run_and_sync_errors(
            partial(self._load_state, train_step, batches, start, vocab_size, callbacks)
        )
        log_start(config, model, start, describe_length(config, self.corpus.sizes, self.progress))
        if start.checkpoint:
            resume_schedule(config, start.checkpoint, self.progress)
        warn_of_few_steps(config, self.progress)
        world.run_on_rank0(partial(warn_of_added_tokens, config, model.spec, start))

        self._adopt(start, validation, model.spec)
        meter = Meter(world, model.dtype, self.clock)
        with watchdog.allowing(CONNECTING_SECONDS):
            self.tracker = stack.enter_context(Tracker(config, self.directory, meter, self.progress.step))
            world.barrier()  # the other ranks wait here too
        *past_scores, scores = world.run_on_rank0(partial(scores_by_ranking, self.directory))
        checkpoints = stack.enter_context(
            Checkpoints(config, self.directory, world, self._kept_steps(past_scores))
        )
        if config.profile.start:
            profiler = Profiler(config.profile, self.directory, world, self.progress.step)
            stack.enter_context(profiler)
            callbacks.append(Callback(lambda loop, result: profiler.after(result.step)))
        return Loop(
            config,
            state,
            train_step,
            batches,
            self.corpus.validation,
            checkpoints,
            self.tracker,
            stop,
            watchdog,
            callbacks,
            scores,
            max(world.run_on_rank0(partial(ranking_starts, self.directory)), default=0),
            PeriodicTasks(config, model, vocab_size, self.tracker) if config.eval.tasks_every else None,
        )

    def _find_start(self) -> StartingPoint:
        """Find the checkpoint to resume or the weights to start from, and take over their settings."""
        config, world = self.config, self.world
        start = find_start(config, self.directory, world)
        if start.checkpoint:
            config = with_first_launch_values(config, start.checkpoint)
            check_past_skips(config, start.checkpoint)
        elif start.weights and self.datasets[0] is None:
            check_has_data(config, start.weights)
        earlier = (stored.config if stored else None for stored in (start.checkpoint, start.weights))
        self.config = with_pins(config, world, *earlier)
        if start.weights:
            with working():
                self.config = world.run_and_sync_errors(partial(begin_stage, self.config, start.weights))
                start = replace(start, notes=describe_stage(self.config, start.weights))
        return start

    def _open_teacher(self) -> Teacher | None:
        """Open any teacher, and keep the commit that a hub name stands for with the run."""
        teacher = open_teacher(self.config, self.world, self.build)
        if teacher:
            with (
                working(),
                about_teacher(teacher.name),
            ):  # so that bad weights are refused before any data is read
                self.world.run_and_sync_errors(lambda: teacher.spec.identity)
            pins = list(dict.fromkeys([*self.config.model.pins, *teacher.config.model.pins]))
            self.config = replace(self.config, model=replace(self.config.model, pins=pins))
        return teacher

    def _prepare_data(self, start: StartingPoint, vocab_size: int | None) -> None:
        """Open the data at the position to resume from, and work out the run's length in steps."""
        world, checkpoint = self.world, start.checkpoint
        config = self.config = self._open_data(
            self.config, vocab_size, checkpoint.data if checkpoint else None
        )
        if checkpoint:
            self.progress = checkpoint.progress  # which a failure of the next line reports
            self.progress = world.run_and_sync_errors(
                partial(resume_progress, config, checkpoint, self.corpus)
            )
        check_has_validation(config, self.corpus.validation)
        check_tasks(config, self.corpus, world)
        self.progress.epoch_rows = epoch_rows(config, self.corpus.sizes)
        self.config = world.run_and_sync_errors(partial(with_steps, config, self.progress, checkpoint))

    def _settle_vocabulary(self, start: StartingPoint, needed: int) -> int:
        """Return the vocabulary's size. A new run also gets its `model.untie_head` and `lora.token_ids`."""
        world = self.world
        vocab_size = world.run_and_sync_errors(partial(choose_vocab_size, self.config, needed, start))
        if start.checkpoint:
            return vocab_size
        with working():
            if not start.weights:
                self.config = world.run_and_sync_errors(partial(with_untied_head, self.config))
            choose = partial(with_token_ids, self.config, start.weights, vocab_size, is_chat=self.corpus.chat)
            self.config = replace(self.config, lora=world.run_on_rank0(choose).lora)
        return vocab_size

    def _kept_steps(self, past_scores: list[Scores]) -> list[int]:
        """Return the steps whose checkpoints are never pruned: the ends and the bests of earlier phases."""
        kept = [phase.step for phase in self.progress.phases]
        kept += self.world.run_on_rank0(partial(final_steps, self.directory))
        for scores in past_scores:
            kept += best_steps(scores)[: self.config.checkpointing.best_count]
        return kept

    def _open_data(self, config: Config, vocab_size: int | None, position: dict[str, Any] | None) -> Config:
        """Open `self.corpus`, and return the config with its batch sized to the data."""
        opened: list[tuple[Config, Corpus]] = []

        def open_once(config: Config) -> Corpus:
            if opened and opened[-1][0] != config:
                opened.pop()[1].close()
            if not opened:
                opened.append((config, open_corpus(config, self.world, vocab_size, *self.datasets, position)))
            return opened[-1][1]

        if position is None:
            config = with_batch(config, lambda config: open_once(config).sizes)
        self.corpus = open_once(config)
        self.is_data_open = True
        return replace(config, train=replace(config.train, min_epoch_steps=None))

    def _validation_hash(self, start: StartingPoint) -> str:
        """Return a hash of what the validation loss is computed on, and of the objective that computes it."""
        objective = asdict(self.config.objective)
        objective["target"] = start.provenance["code"].get("objective.target")
        distillation = {key: objective.pop(key) for key in DISTILL_KEYS}
        for key in ("z_loss", *GRPO_KEYS):  # which the validation loss leaves out
            del objective[key]
        if self.config.objective.samples_rollouts:  # then it is the reward of sampled completions
            keys = flatten({"rollout": asdict(self.config.rollout)})
            objective = {key: value for key, value in keys.items() if not traits(key)}
            code = {
                key: value
                for key, value in start.provenance["code"].items()
                if key.startswith(("objective.", "rollout."))
            }
            rewards = [
                (entry.target.rpartition(":")[2], entry.weight, entry.args)
                for entry in self.config.objective.reward_entries
            ]
            objective |= {"code": code, "rewards": rewards}
        if self.config.teacher.path:
            objective |= distillation
        data = self.corpus.validation
        return digest(data.fingerprint if data else None, objective)[:16]

    def _adopt(self, start: StartingPoint, validation: str, spec: ModelSpec) -> None:
        """Make the directory this launch's. From here on, the command can no longer be refused."""
        world, idle = self.world, is_idle(self.config, start, self.directory)
        if idle and start.ended:
            self.unchanged = start.ended
        launch = Launch(self.shape.record(), self.progress.phases, validation, idle)
        self.failures.has_begun = True
        if is_first_local_rank():  # each node may have a home folder of its own
            remember_destinations(self.config)
        world.run_on_rank0(self.failures.log_file.open)
        world.run_on_rank0(partial(adopt, self.directory, start, self.config, launch, world))
        world.run_on_rank0(partial(self._keep_inputs, spec, afresh=start.checkpoint is None))

    def _keep_inputs(self, spec: ModelSpec, *, afresh: bool) -> None:
        with writing(self.directory.inputs_dir):
            keep_inputs(self.directory, read_inputs(self.config, spec), afresh=afresh)

    def _import_user_code(self) -> list[Callback]:
        """Import all the code that the config names, and return the callbacks.

        This comes before the data are tokenised, which may take hours.
        """
        config = self.config
        for key, target in training_code(config).items():
            if not key.startswith("callbacks"):
                import_callable(key, target)
        callbacks = [*map(load_callback, config.callbacks), *map(as_callback, self.callbacks)]
        stateful(callbacks)  # refuses half of the pair of methods
        return callbacks

    def _load_state(
        self,
        train_step: TrainStep,
        batches: BatchSource,
        start: StartingPoint,
        vocab_size: int,
        callbacks: Sequence[Callback],
    ) -> TrainState:
        """Load the weights, and on a resume all other state. Return what checkpoints are made from."""
        model, spec, optimizer = train_step.model, train_step.model.spec, train_step.optimizer
        others: dict[str, NamedState] = {
            **batches.states(),
            "callbacks": CallbackStates(stateful(callbacks), model.parameters),
        }
        state = TrainState(
            weights=model.trainable,
            frozen={name: p for name, p in model.parameters.items() if name in spec.saved_frozen},
            buffer_state=BufferState(model.buffers),
            optimizer_state=OptimizerState(optimizer.parts, optimizer.given, optimizer.is_custom),
            progress=self.progress,
            data_position=self.corpus.train.position,
            vocab_size=vocab_size,
            chat=self.corpus.chat,
            source=spec.identity,
            named={**model.objective.states(), **others},
        )
        load_weights(model, start.checkpoint, start.weights)
        if start.checkpoint:
            state.optimizer_state.load(Reader(start.checkpoint.path), start.checkpoint.optimizer)
            start.checkpoint.load_states(others)
        return state

    def _record(self, result: Result) -> None:
        if self.unchanged:
            result = replace(result, mesh=self.unchanged.mesh)
        with writing(self.directory.result_file):
            self.directory.write_result(result)

    def _reached(self) -> Result:
        """Return a failed result with the current step, loss and mesh."""
        return Result("failed", self.progress.step, self.progress.loss, mesh=self.shape.record())
