"""Comparing what the ranks recorded with one plain process, and the table that `verify` prints.

Each step of the plain process starts from the mesh's weights, and updates them with the mesh's gradient. So
rounding errors cannot build up from step to step, and a fault shows in the check where it arises.
"""

import math
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor

from launcher.batching.micro_batcher import batch_id
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Progress
from launcher.config.schema import Config
from launcher.data.builder import DatasetBuilder
from launcher.data.order.stream import ReaderGroup
from launcher.data.remote.repository import with_pins
from launcher.data.sequences import Sequences
from launcher.kernels.nf4 import PACKED
from launcher.parallel.device import random_state
from launcher.rollouts.packing import PackedRollouts
from launcher.rollouts.source import as_groups
from launcher.storage.rollouts import read_rollouts
from launcher.storage.rundir import RunDirectory
from launcher.train.step import StepResult, norm_limit, remember_norm
from launcher.train.teacher import open_teacher
from launcher.train.vocabulary import fixed_vocab_size
from launcher.verify.plain import PlainTrainer
from launcher.verify.record import Recording, Snapshot
from launcher.verify.reduced_run import build_reduced_spec, shortened


@dataclass(frozen=True)
class Tolerance:
    """The largest relative errors that pass. A tensor's error is measured by its norm."""

    loss: float
    gradient: float
    update: float  # it is made in fp32, except for Muon's matmuls


TOLERANCES = {
    "float32": Tolerance(1e-5, 1e-4, 1e-3),
    "float16": Tolerance(1e-3, 2e-2, 1e-3),
    "bfloat16": Tolerance(5e-3, 1e-1, 1e-3),
    "fp8": Tolerance(2e-2, 3e-1, 1e-3),
}
_MUON_IN_16_BITS = 1e-1
# A gradient that is zero but for rounding, as a key's bias has, is measured against the model's others.
_FLOOR = 1e-2


@dataclass
class Check:
    """One line of the table: a series of comparisons, and the worst of them."""

    name: str
    tolerance: float = 0
    count: int = 0
    error: float = 0
    where: str = ""  # the first comparison that failed; if none did, the worst

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # not for NaN

    def note(self, error: float, where: str) -> None:
        self.count += 1
        if self.passed and not error <= self.error:
            self.error, self.where = error, where

    def cells(self) -> tuple[str, ...]:
        error = f"{self.error:.1e}" if self.error else "0"
        tolerance = f"{self.tolerance:.0e}" if self.tolerance else "exact"
        result = "ok" if self.passed else "DIFFERS"
        return self.name, error, tolerance, result if self.count else "none to compare", self.where


@dataclass
class Report:
    """The checks that `verify` made, which print as a table with a conclusion."""

    notes: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)  # of parameters, in the order in which they arose

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def add(self, name: str, tolerance: float = 0) -> Check:
        self.checks.append(Check(name, tolerance))
        return self.checks[-1]

    def __str__(self) -> str:
        rows = [check.cells() for check in self.checks]
        table = tabulate(rows, ("check", "error", "tolerance", "result", "where"), disable_numparse=True)
        return "\n".join([*self.notes, "", table, "", self._conclusion()])

    def _conclusion(self) -> str:
        failed = [check for check in self.checks if not check.passed]
        if not failed:
            return "PASSED: this mesh computes what one plain process does."
        if self.mismatches:
            return f"FAILED: the first parameter that differs is {self.mismatches[0]}."
        return f"FAILED: no parameter differs, but the check `{failed[0].name}` does, at {failed[0].where}."


def compare(config: Config, mesh: Recording, resumed: Recording) -> Report:
    """Repeat the recorded steps in one plain process, and compare the two. Also check the resumed step."""
    config = with_pins(shortened(mesh.completed(config), str(mesh.folder)))
    comparison = _Comparison(config, mesh)
    if config.objective.samples_rollouts:
        for result in mesh.results:
            groups = as_groups(read_rollouts(RunDirectory(mesh.folder), result.step))
            packed = PackedRollouts(groups, config, comparison.plain.spec)
            comparison.step(result, packed.take(range(len(packed))))
    else:
        with closing(DatasetBuilder(config, fixed_vocab_size(config), ReaderGroup()).corpus()) as corpus:
            for result in mesh.results:
                indices = range(config.train.batch_at(result.step))
                comparison.step(result, corpus.train.batch(result.step, indices))
    comparison.resume(resumed)
    return comparison.report


class _Comparison:
    def __init__(self, config: Config, mesh: Recording) -> None:
        self.config, self.mesh, self.progress = config, mesh, Progress()
        precision = "fp8" if config.precision.fp8 else str(mesh.dtype).removeprefix("torch.")
        self.tolerance = tolerance = TOLERANCES[precision]
        start = find_checkpoint(config.train.init_from) if config.train.init_from else None
        spec = build_reduced_spec(mesh.layers, config, mesh.vocab_size)
        teacher = open_teacher(config, build=partial(build_reduced_spec, mesh.layers))
        self.plain = PlainTrainer(spec, config, torch.device(mesh.device), start, teacher)

        self.report = report = Report()
        report.notes.append(f"{_describe_world(mesh)} in {precision}, against one plain process in float32.")
        if mesh.layers < mesh.all_layers:
            report.notes.append(
                f"The model is cut to {mesh.layers} of its {mesh.all_layers} layers (verify.layers)."
            )
        if teacher:
            report.notes.append(f"The teacher keeps at most as many layers as the student, {mesh.layers}.")
        if spec.moe and mesh.dtype != torch.float32:
            report.notes.append("Rounding sends a few tokens to other experts; precision=fp32 is sharper.")
        initial, self.batches = report.add("initial weights"), report.add("batches")
        self.loss = report.add("loss", tolerance.loss)
        self.sampler, self.loss_floor = None, 0.0
        if config.objective.rewards:  # its loss is a sum of advantages, which may cancel
            self.sampler, self.loss_floor = report.add("sampler: log-probabilities", tolerance.gradient), 1.0
        self.norm = report.add("gradient norm", tolerance.gradient)
        self.gradients = {n: report.add(f"gradient of {n}", tolerance.gradient) for n in self.plain.trainable}
        rough = self.plain.momenta and mesh.dtype != torch.float32
        self.updates = report.add("updates", _MUON_IN_16_BITS if rough else tolerance.update)
        self.replicas = report.add("equality of replicas")

        weights = mesh.snapshot("weights", 0)
        for name, parameter in self.plain.parameters.items():
            error = _tensor_error(self._weight(weights, name), self._in_stored_precision(name, parameter))
            self._note(initial, error, name, "before step 1")
        self._compare_replicas(weights, "before step 1")

    def step(self, result: StepResult, batch: Sequences) -> None:
        step, plain = result.step, self.plain
        self.batches.note(float(result.batch_id != batch_id(batch)), f"step {step}")
        generator = random_state(plain.device)
        self.loss.note(
            _scalar_error(result.loss, plain.forward_backward(batch), self.loss_floor), f"step {step}"
        )
        if self.sampler:
            self.sampler.note(result.metrics.get("logprob_difference", 0.0), f"step {step}")
        if step == 1 and not torch.equal(generator, random_state(plain.device)):
            self.report.notes.append(
                "The model draws random numbers, which differ by mesh; turn its dropout off."
            )
        norm = math.hypot(*(_norm(p.grad) for p in plain.trainable.values() if p.grad is not None))
        self.norm.note(_scalar_error(result.grad_norm, norm), f"step {step}")
        # By the mesh's norm, so that rounding cannot put the two on either side of the limit.
        if not self._is_skipped(step, result.grad_norm):
            self._compare_gradients(result, norm)
            plain.update(result.lr)
        self._compare_update(result)
        self._compare_replicas(self.mesh.snapshot("weights", step), f"after step {step}")

    def resume(self, resumed: Recording) -> None:
        """Check that the resumed run loaded what the mesh held, and then took the same step."""
        step, report, world = self.config.verify.steps - 1, self.report, _describe_world(resumed)
        report.notes.insert(1, f"Saved after step {step} of {step + 1}, and resumed on {world}.")
        for kind, title in (("weights", "weights"), ("optimizer", "optimizer state")):
            check = report.add(f"resume: {title}")
            held, loaded = self.mesh.snapshot(kind, step), resumed.snapshot(kind, step)
            for name in held.names:
                # The resumed run may compute in fp32.
                found = self._in_stored_precision(name, loaded.unsharded(name))
                self._note(check, _tensor_error(found, held.unsharded(name)), name, "after the resume")
        self._compare_replicas(self.mesh.snapshot("optimizer", step), f"after step {step}")
        first, again = self.mesh.results[-1], resumed.results[-1]
        same = (again.step, again.batch_id, again.lr) == (first.step, first.batch_id, first.lr)
        report.add("resume: next batch").note(float(not same), f"step {first.step}")
        error = _scalar_error(again.loss, first.loss, self.loss_floor)
        report.add("resume: next loss", self.tolerance.loss).note(error, f"step {first.step}")

    def _is_skipped(self, step: int, norm: float) -> bool:
        if step in self.config.train.skip_steps:
            return True
        limit = norm_limit(self.config.train, self.progress)
        remember_norm(self.progress, norm)
        return norm > limit

    def _weight(self, snapshot: Snapshot, name: str) -> Tensor:
        """Return one of the mesh's weights, dequantised if the mesh holds it in 4 bits."""
        form = self.plain.spec.quantized.get(name)
        if form is None:
            return snapshot.unsharded(name)
        packed = snapshot.unsharded(name + PACKED).view(torch.float32)
        return self._in_stored_precision(name, form.unpack(packed, torch.float32))

    def _in_stored_precision(self, name: str, tensor: Tensor) -> Tensor:
        """Round a frozen base weight under LoRA to the dtype in which the mesh holds it."""
        if name in self.plain.spec.lora_base:
            return tensor.to(self.mesh.dtype).float()
        return tensor

    def _compare_gradients(self, result: StepResult, norm: float) -> None:
        """Compare the gradients, and then give the plain parameters the mesh's."""
        trainable, step, clip = self.plain.trainable, result.step, self.config.train.clip
        typical = norm / math.sqrt(sum(p.numel() for p in trainable.values()))
        # Undoing the clip by the mesh's own norm shows a wrong scale, which clipping would hide.
        clipped = min(1.0, clip / (result.grad_norm + 1e-6)) if clip else 1.0
        recorded = self.mesh.snapshot("gradients", step)
        for name, parameter in trainable.items():
            expected, parameter.grad = parameter.grad, None
            if expected is None:
                expected = torch.zeros_like(parameter)
            found = torch.zeros(parameter.shape)
            if name in recorded:
                found = recorded.unsharded(name)
                parameter.grad = found.to(parameter.device)
            floor = _FLOOR * typical * math.sqrt(parameter.numel())
            error = _tensor_error(found / clipped, expected, floor)
            self._note(self.gradients[name], error, name, f"in the gradient of step {step}", f"step {step}")

    @torch.no_grad()
    def _compare_update(self, result: StepResult) -> None:
        """Compare the updated weights, and then give the plain parameters the mesh's."""
        before, after = (self.mesh.snapshot("weights", step) for step in (result.step - 1, result.step))
        for name, parameter in self.plain.parameters.items():
            found, expected = self._weight(after, name), self._in_stored_precision(name, parameter.cpu())
            # Weights can be so much larger than their update that their own rounding hides it.
            rounding = torch.finfo(torch.float32).eps * _norm(expected)
            change = max(
                _norm(expected - self._weight(before, name)), rounding / self.updates.tolerance, 1e-30
            )
            error = _norm(found - expected) / change
            self._note(self.updates, error, name, f"in the update of step {result.step}")
            parameter.copy_(found)

    def _compare_replicas(self, snapshot: Snapshot, when: str) -> None:
        for name in snapshot.names:
            difference = snapshot.replica_difference(name)
            if difference is not None:
                self._note(self.replicas, difference, name, f"between replicas {when}")

    def _note(self, check: Check, error: float, name: str, when: str, where: str | None = None) -> None:
        check.note(error, where or name)
        if not error <= check.tolerance:
            self.report.mismatches.append(f"{name}, {when}")


def _describe_world(recording: Recording) -> str:
    size = recording.shape.size
    if size == 1:
        return f"1 {recording.device} rank"
    return f"{size} {recording.device} ranks as {recording.shape}"


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.detach().double()).item()


def _tensor_error(found: Tensor, expected: Tensor, floor: float = 0) -> float:
    return _norm(found - expected.cpu()) / max(_norm(expected), floor, 1e-30)


def _scalar_error(found: float, expected: float, floor: float = 0) -> float:
    return abs(found - expected) / max(abs(expected), floor, 1e-30)
