"""A spec spread over a mesh."""

import math
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.kernels.matmul import route_matmuls
from launcher.modeling.spec import ModelSpec, allocate, canonical_names, stored_buffers
from launcher.objectives.base import LossFunction
from launcher.objectives.batch import Batch, MicroBatch
from launcher.objectives.catalog import build_objective
from launcher.optim.groups import choose_rates
from launcher.parallel import fsdp, precision
from launcher.parallel.branches import CallOrder, UnusedParameters
from launcher.parallel.compiler import choose_compiler
from launcher.parallel.experts import apply_ep
from launcher.parallel.fsdp_units import check_class_names
from launcher.parallel.mesh import Mesh
from launcher.parallel.offload import offloaded_activations
from launcher.parallel.precision import compute_dtype
from launcher.parallel.recompute import check_blocks, transform_blocks
from launcher.parallel.tensor import apply_tp, check_tensor_plan
from launcher.tracking.metrics import Metrics
from launcher.train.balance import Balancer
from launcher.train.batches import Slicer
from launcher.train.stage import Stage


class ShardedModel:
    """This rank's part of a model. Its weights have memory but no values until they are filled or loaded."""

    def __init__(self, spec: ModelSpec, config: Config, slicer: Slicer, memory: int) -> None:
        """Takes the spec's network apart. `memory` is a device's, in bytes. Collective."""
        self.spec, self.config, self.slicer, self.mesh = spec, config, slicer, slicer.mesh
        self.dtype = compute_dtype(config.precision, self.mesh.device)
        self.state_device = torch.device("cpu") if config.offload.parameters else self.mesh.device
        self.size = sum(parameter.numel() for parameter in spec.network.parameters())
        self.trained_size = sum(p.numel() for p in spec.network.parameters() if p.requires_grad)
        self.objective = build_objective(config)
        self.flops = self.objective.flops(spec.flops())
        self.reshard_policy = fsdp.ReshardPolicy.choose(
            config, self.mesh.shape, self.size, memory, spec.expert_size()
        )
        self.names = canonical_names(spec.network)
        check_techniques(spec, config, self.mesh.shape)
        self.compiler = choose_compiler(config, spec.plan.blocks_of(spec.network), self.mesh)
        if self.compiler:
            compat.allow_shapes(1 + len(config.train.batch_ramp))
        # A hook on the experts would break a compiled block's graph, so the block takes their hooks.
        # A user's block keeps them where they are, since it might skip its experts on some ranks.
        self.hooks_outside_blocks = self.compiler is not None and not config.model.target
        self.rates = choose_rates(spec, config.optim)
        self.buffer_names = set(stored_buffers(spec.network))
        self.balancer = None
        if spec.moe:
            split_rows = [part.get_group() for part in (self.mesh.cp, self.mesh.tp) if part.size() > 1]
            self.balancer = Balancer(spec.moe, self.mesh.device, split_rows)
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
        self.objective.attach(self)
        self.unused, self.call_order = None, None
        if spec.branches:
            self.unused = UnusedParameters(self.mesh.world, list(self.stages.values()), self.trainable)
        if self.unused and fsdp.leaves_experts(config, self.mesh.shape, self.dtype):
            for stage in self.stages.values():
                self.unused.watch(
                    p for stack in spec.plan.experts_of(stage.network) for p in stack.parameters()
                )
        if spec.branches and self.mesh.shape.size > self.mesh.shape.pp:
            self.call_order = CallOrder(self.mesh, self.communicating)

    def forward_backward(self, batch: Batch, scale: float) -> Metrics:
        """Leave `scale` × the gradient of the loss, and return this rank's metrics. Collective."""
        metrics = Metrics()
        if self.balancer:
            self.balancer.loads.zero_()
        self._pass(self.objective.prepare(batch), scale, metrics)
        if self.balancer:
            dist.all_reduce(self.balancer.loads)
            metrics.add("moe_imbalance", self.balancer.imbalance(), 1)
        if self.unused:
            self.unused.drop_gradients(list(self.rates))
        return metrics

    def score(self, batch: Batch, metrics: Metrics) -> None:
        """Add this rank's share of the loss and the other metrics. Collective."""
        self.forward_only(self.objective.prepare(batch), self.objective.loss, metrics)

    def buffers(self) -> dict[str, Tensor]:
        """Those that belong with the weights."""
        return {
            name: buffer
            for stage in self.stages.values()
            for name, buffer in stage.network.named_buffers()
            if name in self.buffer_names
        }

    def copies(self, name: str) -> int:
        """The number of ranks that hold the same part of a parameter."""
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
        self._pass(batch, 1.0, metrics)
        for stage in self.stages.values():
            stage.loss = self.objective.loss
            fsdp.reshard(stage.train())

    def _pass(self, batch: Batch, scale: float, metrics: Metrics) -> None:
        if self.config.precision.fp8:
            precision.compute_weight_scales(list(self.stages.values()))
        with ExitStack() as stack:
            if self.compiler and self.compiler.fallback:
                stack.enter_context(self.compiler.fallback.guard())
            if self.call_order:
                stack.enter_context(self.call_order.checking())
            self._run(batch, scale, metrics)

    def _run(self, batch: Batch, scale: float, metrics: Metrics) -> None:
        (stage,) = self.stages.values()
        for micro_batch in batch.micro_batches:
            fsdp.prepare_micro_batch(stage, self.reshard_policy, last=micro_batch is batch.micro_batches[-1])
            inputs = self._trim(micro_batch).to(self.mesh.device)
            loss = stage(inputs.tokens, inputs, scale, metrics)
            if torch.is_grad_enabled():
                loss.backward()

    def _trim(self, micro_batch: MicroBatch) -> MicroBatch:
        """Compiled blocks, a GPU's kernels and CP's chunks need one shape, and a user's model may too."""
        shape, is_users = self.mesh.shape, bool(self.config.model.target)
        if self.compiler or self.mesh.device.type != "cpu" or shape.cp > 1 or is_users:
            return micro_batch
        return micro_batch.trim(shape.tp)

    def _build_stages(self) -> dict[int, Stage]:
        return {0: self._parallelize(self.spec.network, is_last=True)}

    def _parallelize(self, network: nn.Module, *, is_last: bool) -> Stage:
        """Apply each technique, in the one order that works. CP needs no step: it comes with the layout."""
        config, mesh, plan = self.config, self.mesh, self.spec.plan
        for name, parameter in network.named_parameters():
            if name in self.spec.lora_base:
                parameter.data = parameter.data.to(self.dtype)
        if config.precision.fp8:
            gathered = fsdp.evenly_gathered(network, config, mesh.shards, self.reshard_policy)
            precision.convert_to_fp8(plan.blocks_of(network), gathered)
        if mesh.shape.tp > 1:
            apply_tp(network, plan, mesh.tp)
        if mesh.shape.ep > 1:
            for stack in plan.experts_of(network):
                apply_ep(stack, mesh.experts[1])
        route_matmuls(network, self.dtype, mesh.device)
        transform_blocks(plan.blocks_of(network), config, self.compiler)

        stage = Stage(network, self.spec, self.objective, is_last=is_last, compile=self.compiler is not None)
        stage.tp_rank, stage.tp_size = mesh.tp.get_local_rank(), mesh.shape.tp
        if config.offload.activations:
            stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None
            stage.saving = partial(offloaded_activations, mesh.device, stream)
        fsdp.apply_fsdp(stage, network, plan, mesh, config, self.dtype, self.reshard_policy)
        if self.hooks_outside_blocks:
            self._gather_experts_with_blocks(network)
        allocate(stage, self.state_device)
        self._watch_blocks(stage)
        if self.balancer:
            self.balancer.watch(network, plan.blocks_of(network))
            stage.balancer = self.balancer
        return stage.train()

    def _gather_experts_with_blocks(self, network: nn.Module) -> None:
        """Have FSDP gather each block's experts when the block begins, outside its compiled graph."""
        for block in self.spec.plan.blocks_of(network):
            for stack in self.spec.plan.experts_of(network):
                if isinstance(stack, FSDPModule) and stack in block.modules():
                    compat.move_fsdp_hooks(stack, block)

    def _watch_blocks(self, stage: Stage) -> None:
        blocks, shape = self.spec.plan.blocks_of(stage.network), self.mesh.shape
        stacks = self.spec.plan.experts_of(stage.network)
        self.communicating[stage] = "the model"
        for name, module in stage.network.named_modules():
            if self.hooks_outside_blocks and module in stacks:
                continue
            if isinstance(module, FSDPModule) or module in blocks:
                module.register_forward_hook(stage.attach_terms, prepend=True)  # before FSDP's own
            has_split_experts = shape.ep > 1 and module in (blocks if self.hooks_outside_blocks else stacks)
            is_split = has_split_experts or (module in blocks and shape.cp * shape.tp > 1)
            if isinstance(module, FSDPModule) or is_split:
                self.communicating[module] = name


class PipelinedModel(ShardedModel):
    def __init__(self, spec: ModelSpec, config: Config, slicer: Slicer, memory: int) -> None:
        from launcher.parallel.pipeline import Pipeline  # slow to import

        super().__init__(spec, config, slicer, memory)
        dtype = torch.float32 if spec.fp32_residual else self.dtype
        hidden = torch.empty(
            len(slicer.columns) // self.mesh.shape.tp, spec.width, dtype=dtype, device="meta"
        )
        # The first stage and the last each hold a tied embedding, and keep them equal by equal updates.
        self.tied = next((first for name, first in self.names.items() if name != first), "")
        stages: dict[int, nn.Module] = dict(self.stages)
        tied = self.parameters.get(self.tied)
        self.pipeline = Pipeline(stages, self.mesh, hidden, tied)

    def copies(self, name: str) -> int:
        return super().copies(name) * (2 if name == self.tied else 1)

    def _run(self, batch: Batch, scale: float, metrics: Metrics) -> None:
        inputs = [micro_batch.to(self.mesh.device) for micro_batch in batch.micro_batches]
        feed = [{"batch": micro_batch, "scale": scale, "metrics": metrics} for micro_batch in inputs]
        self.pipeline.run([micro_batch.tokens for micro_batch in inputs], feed)

    def _build_stages(self) -> dict[int, Stage]:
        from launcher.parallel.pipeline import split_stages

        count = self.config.mesh.stages(self.mesh.shape.pp)
        networks = split_stages(self.spec.network, self.spec.plan, self.mesh, count)
        return {
            index: self._parallelize(part, is_last=index == count - 1) for index, part in networks.items()
        }


def shard_model(spec: ModelSpec, config: Config, mesh: Mesh, memory: int | None = None) -> ShardedModel:
    """Collective."""
    kind = PipelinedModel if mesh.shape.pp > 1 else ShardedModel
    return kind(spec, config, Slicer(config, mesh, spec), memory or fsdp.device_memory(mesh.world))


def check_techniques(spec: ModelSpec, config: Config, shape: MeshShape) -> None:
    """Refuse those that this model cannot take, or that do not combine."""
    check_class_names(spec.network, spec.plan, config.fsdp)
    if spec.no_packing_reason and config.objective.kind.examples == "pairs":
        raise UsageError(
            f"{spec.no_packing_reason}, so it is exact only where each row is one document, and "
            f"objective={config.objective.name} puts two answers in a row. Use a model whose tokens "
            "meet only through the layout."
        )
    if spec.no_packing_reason and (shape.cp * shape.tp > 1 or config.data.packing != "none"):
        raise UsageError(
            f"{spec.no_packing_reason}, so it is exact only where each row is one document on one rank; "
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
    if shape.ep > 1 or (config.mesh.ep != 1 and not config.mesh.planned):
        if spec.moe is None:
            raise UsageError("This model has no experts that can be spread; use mesh=fsdp, or mesh.ep=1.")
        if spec.moe.experts % shape.ep:
            raise UsageError(
                f"mesh.ep={shape.ep} does not divide the model's {spec.moe.experts} experts; use a divisor."
            )
    if config.precision.fp8:
        precision.check_fp8(spec.plan.blocks_of(spec.network))
    check_blocks(spec.plan.blocks_of(spec.network), config)
