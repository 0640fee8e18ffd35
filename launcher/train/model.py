"""The model that trains: one rank's shards of it, and the passes that a batch makes through them."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from launcher.batching.batch import Batch
from launcher.batching.micro_batcher import COMPILED_WIDTHS, MicroBatcher
from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.kernels.nf4 import PACKED
from launcher.modeling.quantized import hold_packed
from launcher.modeling.spec import Flops, ModelSpec, allocate, canonical_names, stored_buffers
from launcher.objectives.base import LossFunction, build_objective
from launcher.objectives.teacher import ShardedTeacher, Teacher, about_teacher
from launcher.optim.groups import choose_rates
from launcher.parallel import fsdp, precision
from launcher.parallel.branches import CallOrder, UnusedParameters
from launcher.parallel.compiler import choose_compiler
from launcher.parallel.fsdp_units import check_class_names
from launcher.parallel.mesh import Mesh
from launcher.parallel.offload import offloaded_activations
from launcher.parallel.parallelize import blocks_take_expert_hooks, parallelize
from launcher.parallel.precision import compute_dtype
from launcher.parallel.recompute import check_blocks
from launcher.parallel.tensor import check_tensor_plan
from launcher.tracking.metrics import Metrics
from launcher.train.balance import Balancer
from launcher.train.stage import Stage


class ShardedModel:
    """This rank's part of a model. Its weights are allocated, and have no values until they are loaded."""

    def __init__(
        self,
        spec: ModelSpec,
        config: Config,
        batcher: MicroBatcher,
        memory: int,
        teacher: Teacher | None = None,
    ) -> None:
        """Shard the spec's network in place. `memory` is a device's, in bytes. Collective."""
        self.spec, self.config, self.batcher, self.mesh = spec, config, batcher, batcher.mesh
        self.dtype = compute_dtype(config.precision, self.mesh.device)
        self.state_device = torch.device("cpu") if config.offload.parameters else self.mesh.device
        self.size = sum(parameter.numel() for parameter in spec.network.parameters())
        self.trained_size = sum(p.numel() for p in spec.network.parameters() if p.requires_grad)
        self.objective, self.memory = build_objective(config), memory
        self.objective.before_sharding(spec)
        self._own_flops = spec.flops()
        self.reshard_policy = fsdp.ReshardPolicy.choose(
            config, self.mesh.shape, self.size, memory, spec.expert_size()
        )
        self.names = canonical_names(spec.network) | {name + PACKED: name + PACKED for name in spec.quantized}
        check_techniques(spec, config, self.mesh.shape)
        self.compiler = choose_compiler(config, spec.plan.blocks_of(spec.network), self.mesh)
        if self.compiler:
            batcher.is_compiled = True
            compat.allow_shapes(COMPILED_WIDTHS * (1 + len(config.train.batch_ramp) + bool(teacher)))
        self.rates = choose_rates(spec, config.optim)
        self.buffer_names = set(stored_buffers(spec.network))
        self.balancer = None
        if spec.moe:
            sequence_groups = [part.get_group() for part in (self.mesh.cp, self.mesh.tp) if part.size() > 1]
            self.balancer = Balancer(spec.moe, self.mesh.device, sequence_groups)
            if self.mesh.separates_experts:
                _ = self.mesh.experts  # every rank makes the groups, also one whose stage has no experts

        self.communicating: dict[nn.Module, str] = {}  # the modules whose call is a collective, by name
        self.stages = self._build_stages()
        self.parameters: dict[str, nn.Parameter] = {
            self.names[name]: parameter
            for stage in self.stages.values()
            for name, parameter in stage.network.named_parameters()
        }
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self.teacher = self._shard_teacher(teacher) if teacher else None
        self.objective.attach(self)
        self.unused: UnusedParameters | None = None
        self.call_order: CallOrder | None = None
        if spec.branches:
            self._guard_against_branches()

    @property
    def flops(self) -> Flops:
        """The FLOPs of the latest step."""
        flops = self.objective.flops(self._own_flops)
        return self.teacher.teacher.added_to(flops) if self.teacher else flops

    def forward_backward(self, batch: Batch, scale: float) -> Metrics:
        """Accumulate `scale` × the gradient of the loss, and return this rank's metrics. Collective.

        The objective must have prepared the batch.
        """
        metrics = Metrics()
        if self.balancer:
            self.balancer.loads.zero_()
        self._run_batch(batch, scale, metrics)
        if self.balancer:
            dist.all_reduce(self.balancer.loads)
            metrics.add("moe_imbalance", self.balancer.imbalance(), 1)
        if self.unused:
            self.unused.drop_gradients(list(self.rates))
        return metrics

    def score(self, batch: Batch, metrics: Metrics) -> None:
        """Evaluate a batch, and add this rank's share of the results to `metrics`. Collective."""
        self.forward_only(self.objective.prepare(batch), self.objective.loss, metrics)

    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers that are stored with the weights, by name."""
        return {
            name: buffer
            for stage in self.stages.values()
            for name, buffer in stage.network.named_buffers()
            if name in self.buffer_names
        }

    def copies(self, name: str) -> int:
        """Return how many ranks hold the same shard of a parameter."""
        placements = self.parameters[name].placements  # type: ignore[attr-defined]
        mesh = self.parameters[name].device_mesh  # type: ignore[attr-defined]
        return math.prod(
            mesh.size(dim) for dim, placement in enumerate(placements) if placement.is_replicate()
        )

    @torch.no_grad()
    def forward_only(self, batch: Batch, loss: LossFunction, metrics: Metrics) -> None:
        """Run the batch through the model without gradients, and call `loss` on the logits. Collective."""
        for stage in self.stages.values():
            stage.eval().loss = loss
        self._run_batch(batch, 1.0, metrics)
        for stage in self.stages.values():
            stage.loss = self.objective.loss
            fsdp.reshard(stage.train())

    def _run_batch(self, batch: Batch, scale: float, metrics: Metrics) -> None:
        if self.config.precision.fp8:
            precision.compute_weight_scales(list(self.stages.values()))
        with ExitStack() as stack:
            if self.compiler and self.compiler.fallback:
                stack.enter_context(self.compiler.fallback.guard())
            if self.call_order:
                stack.enter_context(self.call_order.checking())
            self._run_micro_batches(batch, scale, metrics)

    def _run_micro_batches(self, batch: Batch, scale: float, metrics: Metrics) -> None:
        (stage,) = self.stages.values()
        for micro_batch in batch.micro_batches:
            fsdp.prepare_micro_batch(stage, self.reshard_policy, last=micro_batch is batch.micro_batches[-1])
            inputs = micro_batch.to(self.mesh.device)
            loss = stage(inputs.tokens, inputs, scale, metrics)
            if torch.is_grad_enabled():
                loss.backward()

    def _shard_teacher(self, teacher: Teacher) -> ShardedTeacher:
        spec, config = teacher.without_head(self.mesh.shape.tp), teacher.config
        if self.mesh.shards == 1:  # a second copy would save no traffic
            config = replace(config, fsdp=replace(config.fsdp, reshard_after_forward=True))
        self.batcher.suit(spec, config)
        with about_teacher(teacher.name):
            return ShardedTeacher(teacher, type(self)(spec, config, self.batcher, self.memory))

    def _build_stages(self) -> dict[int, Stage]:
        return {0: self._build_stage(self.spec.network, is_last=True)}

    def _build_stage(self, network: nn.Module, *, is_last: bool) -> Stage:
        """Place the network, or one pipeline stage of it, on the mesh and allocate its shards."""
        config, mesh, plan = self.config, self.mesh, self.spec.plan
        for name, parameter in network.named_parameters():
            if name in self.spec.lora_base:  # it never trains, so it needs no fp32 copy
                parameter.data = parameter.data.to(self.dtype)
        hold_packed(network, self.spec.quantized, self.dtype)
        stage = Stage(network, self.spec, self.objective, is_last=is_last, compile=self.compiler is not None)
        stage.tp_rank, stage.tp_size = mesh.tp.get_local_rank(), mesh.shape.tp
        if config.offload.activations:
            stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None
            stage.saving = partial(offloaded_activations, mesh.device, stream)
        parallelize(
            network,
            plan,
            config,
            mesh,
            root=stage,
            reshard_policy=self.reshard_policy,
            compiler=self.compiler,
            fast_cpu_matmuls=True,
        )
        allocate(stage, self.state_device)
        self._watch_blocks(stage)
        if self.balancer:
            self.balancer.watch(network, plan.blocks_of(network))
            stage.balancer = self.balancer
        return stage.train()

    def _guard_against_branches(self) -> None:
        """Prepare for a model whose ranks may use different parameters, or skip a block."""
        stages, shape = list(self.stages.values()), self.mesh.shape
        self.unused = UnusedParameters(self.mesh.world, [*stages], self.trainable)
        if fsdp.leaves_experts(self.config, shape, self.dtype):
            for stage in stages:
                for experts in self.spec.plan.experts_of(stage.network):
                    self.unused.watch(experts.parameters())
        if shape.size > shape.pp:
            self.call_order = CallOrder(self.mesh, self.communicating)

    def _watch_blocks(self, stage: Stage) -> None:
        """Hook the blocks and FSDP's units for `layout.add_loss`, and note the modules that communicate."""
        plan, shape = self.spec.plan, self.mesh.shape
        blocks, experts = plan.blocks_of(stage.network), plan.experts_of(stage.network)
        on_blocks = blocks_take_expert_hooks(self.config, self.compiler)
        self.communicating[stage] = "the model"
        for name, module in stage.network.named_modules():
            if on_blocks and module in experts:
                continue
            if isinstance(module, FSDPModule) or module in blocks:
                module.register_forward_hook(stage.attach_terms, prepend=True)  # before FSDP's own
            has_split_experts = shape.ep > 1 and module in (blocks if on_blocks else experts)
            is_split = has_split_experts or (module in blocks and shape.cp * shape.tp > 1)
            if isinstance(module, FSDPModule) or is_split:
                self.communicating[module] = name


class PipelinedModel(ShardedModel):
    """A model that is cut into pipeline stages, of which this rank holds one or more."""

    def __init__(
        self,
        spec: ModelSpec,
        config: Config,
        batcher: MicroBatcher,
        memory: int,
        teacher: Teacher | None = None,
    ) -> None:
        from launcher.parallel.pipeline import Pipeline  # slow to import

        super().__init__(spec, config, batcher, memory, teacher)
        dtype = torch.float32 if spec.fp32_residual else self.dtype
        hidden = torch.empty(
            batcher.length // self.mesh.shape.cp // self.mesh.shape.tp, spec.width, dtype=dtype, device="meta"
        )
        # The first stage and the last each hold a tied embedding, and keep them equal by equal updates.
        self.tied = sorted({first for name, first in self.names.items() if name != first})
        stages: dict[int, nn.Module] = dict(self.stages)
        tied = [self.parameters[name] for name in self.tied if name in self.parameters]
        self.pipeline = Pipeline(stages, self.mesh, hidden, tied)

    def copies(self, name: str) -> int:
        return super().copies(name) * (2 if name in self.tied else 1)

    def _run_micro_batches(self, batch: Batch, scale: float, metrics: Metrics) -> None:
        inputs = [micro_batch.to(self.mesh.device) for micro_batch in batch.micro_batches]
        arguments = [{"batch": micro_batch, "scale": scale, "metrics": metrics} for micro_batch in inputs]
        self.pipeline.run([micro_batch.tokens for micro_batch in inputs], arguments)

    def _build_stages(self) -> dict[int, Stage]:
        from launcher.parallel.pipeline import split_stages

        count = self.config.mesh.stages(self.mesh.shape.pp)
        networks = split_stages(self.spec.network, self.spec.plan, self.mesh, count)
        return {
            index: self._build_stage(part, is_last=index == count - 1) for index, part in networks.items()
        }


def shard_model(
    spec: ModelSpec, config: Config, mesh: Mesh, memory: int | None = None, teacher: Teacher | None = None
) -> ShardedModel:
    """Place a model on the mesh for training or evaluation. Collective."""
    kind = PipelinedModel if mesh.shape.pp > 1 else ShardedModel
    return kind(
        spec, config, MicroBatcher(config, mesh, spec), memory or fsdp.device_memory(mesh.world), teacher
    )


def check_techniques(spec: ModelSpec, config: Config, shape: MeshShape) -> None:
    """Raise a UsageError for a technique that this model cannot take, or two that do not combine."""
    check_class_names(spec.network, spec.plan, config.fsdp)
    if spec.no_packing_reason and config.objective.kind.examples == "pairs":
        raise UsageError(
            f"{spec.no_packing_reason}, so it is exact only where each sequence is one document, and "
            f"objective={config.objective.name} puts two answers in a sequence. Use a model whose tokens "
            "meet only through the layout."
        )
    # Rollouts are packed only where the model allows it.
    is_packed = config.data.packing != "none" and not config.objective.samples_rollouts
    if spec.no_packing_reason and (shape.cp * shape.tp > 1 or is_packed):
        raise UsageError(
            f"{spec.no_packing_reason}, so it is exact only where each sequence is one document on one rank; "
            "set data.packing=none, with mesh.cp=1 and mesh.tp=1."
        )
    if shape.tp > 1 and spec.scanning_layer:
        raise UsageError(
            f"Tensor parallelism cannot split this model's {spec.scanning_layer} layers; set mesh.tp=1. "
            "mesh.cp shares out their heads."
        )
    if shape.tp > 1:
        check_tensor_plan(spec.plan, shape.tp)
        if config.precision.fp8:
            raise UsageError("precision=fp8 does not combine with mesh.tp; use precision=bf16 or mesh.tp=1.")
    is_trained = any(parameter.requires_grad for parameter in spec.network.parameters())  # and so no teacher
    if (
        spec.moe is None
        and is_trained
        and (shape.ep > 1 or (config.mesh.ep != 1 and not config.mesh.planned))
    ):
        raise UsageError("This model has no experts that can be spread; use mesh=fsdp, or mesh.ep=1.")
    if spec.moe and spec.moe.experts % shape.ep:
        raise UsageError(
            f"mesh.ep={shape.ep} does not divide the model's {spec.moe.experts} experts; use a divisor."
        )
    if config.precision.fp8:
        precision.check_fp8(spec.plan.blocks_of(spec.network))
    check_blocks(spec.plan.blocks_of(spec.network), config)
