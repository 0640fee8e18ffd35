"""Traces of each kind of block in a model, and of the layers outside the blocks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from launcher.batching.batch import BatchCounts, MicroBatch
from launcher.common import compat
from launcher.common.errors import LauncherError, UsageError, first_line
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.data.tokenize.tokenizer import open_tokenizer
from launcher.kernels.matmul import matmul_dtype, route_matmuls
from launcher.modeling.build import build_spec
from launcher.modeling.lora.updates import base_linear
from launcher.modeling.moe import is_experts
from launcher.modeling.spec import Flops, ModelSpec
from launcher.objectives.base import build_objective
from launcher.objectives.lm import LanguageModeling
from launcher.parallel.context import ContextSplit, Layout
from launcher.parallel.plan import ParallelPlan, find
from launcher.parallel.recompute import apply_recomputation
from launcher.parallel.tensor import divide_heads
from launcher.planner.cluster import Cluster
from launcher.planner.trace import TRACED_BATCH, Trace
from launcher.tracking.metrics import Metrics
from launcher.train.stage import Stage
from launcher.train.vocabulary import fixed_vocab_size

Mode = Literal["none", "selective", "full"]  # of recomputation
Call = tuple[tuple[Any, ...], dict[str, Any], Any]  # a block's arguments, and what it returned


def spec_without_data(config: Config) -> ModelSpec:
    """Build the model's spec without reading data. If it has no vocabulary size, it gets the tokenizer's."""
    return build_spec(config, fixed_vocab_size(config) or open_tokenizer(config).vocab_size)


class BlockTraces:
    """Traces the parts of a model on demand, and caches the traces."""

    def __init__(self, spec: ModelSpec, config: Config, cluster: Cluster) -> None:
        self.spec, self.config, self.cluster = spec, config, cluster
        self.dtype = cluster.dtype(config.precision)
        self.matmul_dtype = self.dtype if cluster.is_gpu else matmul_dtype(self.dtype, torch.device("cpu"))
        self.blocks = spec.plan.blocks_of(spec.network)
        wanted = cluster.is_gpu if config.train.compile == "auto" else config.train.compile
        self.compiled = bool(wanted and self.blocks)
        self.kinds = _block_kinds(self.blocks)
        self.flops, self.extra_forward_passes = _step_flops(spec, config)
        self._fake = compat.fake_tensors()
        self._network = self._with_fake_weights(spec.network)
        self._outside_blocks, self._block = cache(self._trace_outside_blocks), cache(self._trace_block)

    def block(self, index: int, shape: MeshShape, mode: Mode) -> Trace:
        """Return the trace of block `index` on one rank of that mesh, under that mode of recomputation."""
        method = self.config.mesh.cp_method
        ranks = min(shape.cp, 2) if method == "ring" else shape.cp  # a ring's size does not show in a trace
        split = ContextSplit(method, 0, ranks, "fake") if ranks > 1 else ContextSplit()
        return self._block(self.kinds[index], shape.tp, shape.ep, mode, split)

    def outside_blocks(self) -> Trace:
        """Return the trace of the layers outside the blocks, less the head if the fused loss applies it."""
        return self._outside_blocks(self.config.train.seq_len, ContextSplit())[0]

    def _trace_outside_blocks(self, length: int, split: ContextSplit) -> tuple[Trace, dict[int, Call]]:
        """Trace the layers outside the blocks, and record the arguments that each kind of block gets.

        Each kind of block runs only once. Later blocks of that kind return the same output.
        """
        calls: dict[int, Call] = {}
        copies = {kind: self._with_fake_weights(self.blocks[kind]) for kind in set(self.kinds)}

        def run_once(kind: int, *args: Any, **kwargs: Any) -> Any:
            if kind not in calls:
                with torch.no_grad():
                    calls[kind] = args, kwargs, copies[kind](*args, **kwargs)
                compat.tensors_in(calls[kind][2])[0].requires_grad_()
            return calls[kind][2]

        for kind, block in zip(self.kinds, self.spec.plan.blocks_of(self._network), strict=True):
            block.forward = partial(run_once, kind)
        returns_logits = base_linear(find(self._network, self.spec.plan.head)) is None
        stage = Stage(
            self._network, self.spec, LanguageModeling(Config()), is_last=returns_logits, compile=False
        )
        with self._tracing():
            tokens = torch.zeros(TRACED_BATCH, length, dtype=torch.int64)
            flat, layout = tokens.ravel(), Layout(tokens, tokens == 0, split)
            batch = MicroBatch(
                tokens, tokens == 0, flat, flat, flat, flat, 1, layout, BatchCounts(1, 1, 1, 1)
            )
            run = partial(stage, tokens, batch, 1.0, Metrics())
            run()
            self._network.zero_grad()
            return Trace(run, length, ring=False), calls

    def _trace_block(self, kind: int, tp: int, ep: int, mode: Mode, split: ContextSplit) -> Trace:
        length = self.config.train.seq_len + -self.config.train.seq_len % tp
        (hidden, *args), kwargs, _ = self._outside_blocks(length, split)[1][kind]
        block = copy.deepcopy(self.blocks[kind])
        if tp > 1:
            _imitate_tensor_parallelism(block, self.spec.plan, tp)
        for experts in filter(is_experts, block.modules()):  # even routing keeps the token count
            _keep_local_experts(experts, ep)
        block = self._with_fake_weights(block)
        if mode != "none":
            apply_recomputation(block, mode)
        with self._tracing():
            local = hidden.new_empty(len(hidden), hidden.shape[1] // tp, *hidden.shape[2:]).requires_grad_()
            ring = split.method == "ring" and split.ranks > 1
            fused = self.compiled and not self.spec.scanning_layer  # a scan is traced without its kernels
            return Trace(partial(block, local, *args, **kwargs), length, ring=ring, compiled=fused)

    def _with_fake_weights(self, module: nn.Module) -> nn.Module:
        """Return a copy with fake weights, which computes as it would on the cluster's devices."""
        module = copy.deepcopy(module).train()
        for part in module.modules():
            for name, weight in list(part.named_parameters(recurse=False)):
                with self._fake:
                    fake = nn.Parameter(torch.empty(weight.shape, dtype=self.dtype), weight.requires_grad)
                setattr(part, name, fake)
            if self.cluster.is_gpu and type(part) is nn.RMSNorm and part.weight is not None:
                part.forward = partial(_FusedNorm.apply, part.weight)  # type: ignore[method-assign]
        if self.matmul_dtype != self.dtype:
            route_matmuls(module, self.dtype, torch.device("cpu"))
        return module

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            with self._fake:
                yield
        except LauncherError:
            raise
        except Exception as error:
            cause = first_line(error)
            raise UsageError(
                f"This model does not run on tensors without values ({cause}), so its memory cannot be "
                "predicted; choose a mesh yourself, such as mesh=fsdp."
            ) from error


def _step_flops(spec: ModelSpec, config: Config) -> tuple[Flops, float]:
    """Return the FLOPs of a step, and how many forward passes the objective adds, such as DPO's reference."""
    model = spec.flops()
    if config.objective.name == "custom":  # it adds none, and building it would import the user's code
        return model, 0
    step = build_objective(config).flops(model)
    return step, (step.per_token - model.per_token) / max(1, model.forward_per_token)


def _block_kinds(blocks: list[nn.Module]) -> list[int]:
    """Return, for each block, the index of the first block with parameters of the same names and shapes."""
    kinds = [[(name, p.shape, p.requires_grad) for name, p in block.named_parameters()] for block in blocks]
    return [kinds.index(kind) for kind in kinds]


def _resized(x: Tensor, times: int, over: int) -> Tensor:
    """Return an empty tensor with the shape that a gather or a scatter along the sequence would give."""
    return x.new_empty(x.shape[0], x.shape[1] * times // over, *x.shape[2:])


# It is a custom operator so that selective recomputation saves its output, as with the real collectives.
_collective = torch.library.custom_op("meshlaunch::imitated_collective", _resized, mutates_args=())
_collective.register_fake(_resized)
_collective.register_autograd(
    lambda ctx, grad: (_collective(grad, *ctx.inverse), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "inverse", inputs[:0:-1]),
)


def _imitate_tensor_parallelism(block: nn.Module, plan: ParallelPlan, degree: int) -> None:
    """Give a block the shapes that it has on one rank, with copies in place of the collectives."""

    def gather(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (_collective(args[0], degree, 1), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": _collective(kwargs["hidden_states"], degree, 1)}

    def scatter(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        return _collective(output, 1, degree)

    styles = {name: style for name, style in (plan.tensor or {}).items() if find(block, name)}
    for name, style in styles.items():
        linear, dim = block.get_submodule(name), int(style == "rowwise")
        whole = "lora_B" if style == "rowwise" else "lora_A"
        for key, weight in list(linear.named_parameters()):
            if weight.ndim > dim and not key.startswith(whole):
                path, _, own = key.rpartition(".")
                part = nn.Parameter(weight.chunk(degree, dim)[0], weight.requires_grad)
                setattr(linear.get_submodule(path), own, part)
        if style == "rowwise":
            linear.register_forward_hook(scatter)
    for layer in {name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"}:
        block.get_submodule(layer).register_forward_pre_hook(gather, with_kwargs=True)
    divide_heads(block, plan, degree)


def _keep_local_experts(experts: nn.Module, ranks: int) -> None:
    for module in experts.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.chunk(ranks)[0], weight.requires_grad))


class _FusedNorm(torch.autograd.Function):
    """Allocates like CUDA's RMSNorm, which saves only its input. The CPU's saves fp32 intermediates."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        weight, x = ctx.saved_tensors
        return torch.empty_like(weight), grad * x
