"""Every private part of torch that the project uses, each with its reason. Checked on torch 2.11 to 2.14."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial, reduce
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from launcher.common.errors import first_line

aten = torch.ops.aten

# The public attention function keeps the log-sum-exp to itself, and a ring merges its blocks by it.
cpu_flash = aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash = aten._flash_attention_forward
cuda_flash_backward = aten._flash_attention_backward
cuda_efficient = aten._scaled_dot_product_efficient_attention
cuda_efficient_backward = aten._scaled_dot_product_efficient_attention_backward
cudnn = aten._scaled_dot_product_cudnn_attention
cudnn_backward = aten._scaled_dot_product_cudnn_attention_backward

# What tensor parallelism sends, as DTensor calls it.
all_gather = torch.ops._c10d_functional.all_gather_into_tensor.default
reduce_scatter = torch.ops._c10d_functional.reduce_scatter_tensor.default
wait = torch.ops._c10d_functional.wait_tensor.default

_USUAL_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute F.linear with oneDNN. Nothing public sends an fp32 matmul there."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def reshape_mesh(world: DeviceMesh, sizes: dict[str, int]) -> DeviceMesh:
    """Return the mesh with these named dimensions. DeviceMesh has no public reshape."""
    return world._unflatten(0, tuple(sizes.values()), tuple(sizes))


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Set a group's timeout. The groups of a DeviceMesh take torch's default, whatever the world's is."""
    for device in group._device_types:
        backend = group._get_backend(device)
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)


def group_named(name: str) -> dist.ProcessGroup:
    """Return the process group of that name. A custom operator can take a name, but not a group."""
    return _resolve_process_group(name)  # type: ignore[arg-type]


def local_region(tensor: Tensor) -> tuple[slice, ...]:
    """Return the slices of the full tensor that this rank holds, as DCP computes them."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def local_shape(tensor: Tensor) -> torch.Size:
    """Return the shape of this rank's shard without running an operator, as a dispatch mode must."""
    return tensor._local_tensor.shape if isinstance(tensor, DTensor) else tensor.shape


def with_local(tensor: DTensor, part: Tensor) -> DTensor:
    """Return a DTensor like `tensor` whose shard is `part`. `from_local` would move an offloaded one."""
    return DTensor(part, tensor._spec, requires_grad=False)


def unwrap_fp8(tensor: Tensor) -> Tensor:
    """Return the fp32 values that torchao keeps inside a weight that is gathered in fp8."""
    if type(tensor).__name__ == "WeightWithDynamicFloat8CastTensor":
        return tensor._tensor  # type: ignore[attr-defined]
    return tensor


@contextmanager
def around_compilation(context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Enter `context` for each compilation that torch runs inside this block."""
    from torch._dynamo.callback import callback_handler

    entered = ExitStack()

    def enter(_: object) -> None:
        entered.enter_context(context())

    def leave(_: object) -> None:
        entered.close()

    callback_handler.register_start_callback(enter)
    callback_handler.register_end_callback(leave)
    try:
        yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset() has removed them
            callback_handler.remove_start_callback(enter)
            callback_handler.remove_end_callback(leave)


def cpu_multiplies_natively(dtype: torch.dtype) -> bool:
    """Return True if this CPU has instructions for matmuls in this 16-bit dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN claims bf16 on every AVX-512 processor, and emulates it slowly on the older ones.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def is_parameter_view(tensor: Tensor) -> bool:
    """Return True for a parameter or a view of one, such as the transpose that autograd saves."""
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place writes to a tensor, which tells whether a copy is still current."""
    return tensor._version


def scale_in_place(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply all the tensors by `factor` in one kernel."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def has_hooks(module: torch.nn.Module) -> bool:
    """Return True if calling the module does more than its class's `forward`."""
    forward = module._forward_pre_hooks or module._forward_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def substitute_parameters(module: torch.nn.Module, substitutes: Callable[[Any], dict[str, Tensor]]) -> None:
    """Have a module's forward method find the tensors of `substitutes(module)` in place of its parameters.

    `functional_call` swaps them in the same way. torch 2.11 cannot compile a swap in the module's `__dict__`.
    """
    # Under a name and not in a closure, which a copy of the module would share. Substitutions may be nested.
    inner = f"forward_without_substitutes_{sum(key.startswith('forward_without') for key in vars(module))}"
    vars(module)[inner] = module.forward

    def with_substitutes(module: Any, *args: Any, **kwargs: Any) -> Any:
        originals = []
        for name, tensor in substitutes(module).items():
            *path, own = name.split(".")
            parameters = reduce(getattr, path, module)._parameters
            originals.append((parameters, own, parameters[own]))
            parameters[own] = tensor
        try:
            return getattr(module, inner)(*args, **kwargs)
        finally:
            for parameters, own, original in originals:
                parameters[own] = original

    replace_forward(module, with_substitutes)


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Enable autograd, which the dispatcher turns off inside an operator, with no outer hooks."""
    with (
        torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def record_cuda_allocations(enabled: bool) -> None:
    """Start or stop recording the allocator's history. torch documents this under a private name."""
    torch.cuda.memory._record_memory_history("all" if enabled else None)


def dump_cuda_allocations(path: str) -> None:
    """Write the recorded history to a file. torch documents this under a private name."""
    torch.cuda.memory._dump_snapshot(path)


def set_allocator_settings(settings: str) -> None:
    """Apply settings in the form of PYTORCH_ALLOC_CONF. Nothing public changes them in a running process."""
    torch._C._accelerator_setAllocatorSettings(settings)


def allocator_settings() -> str:
    """Return the settings that were last applied. torch 2.11 cannot tell, and gives an empty string."""
    return getattr(torch._C, "_accelerator_getAllocatorSettings", str)()


def fake_tensors() -> AbstractContextManager[Any]:
    """Return a mode whose tensors have shapes and no values. Unlike meta tensors, they keep their device."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def join_fake_world(rank: int, size: int) -> None:
    """Start a process group whose collectives return at once. It ships with torch's test helpers."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    _clear_sharding_prop_cache()  # it would hand out the meshes of an earlier world of this size
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


class WatchOperators(TorchDispatchMode):
    """A mode that calls `watch` with every operator of both passes, and its input and output tensors."""

    def __init__(self, watch: Callable[[Any, list[Tensor], list[Tensor]], None]) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.watch(func, tensors_in((args, kwargs)), tensors_in(result))
        return result


def selective_contexts(policy: Callable[..., Any], keepable: Callable[[Any], bool]) -> tuple[Any, Any]:
    """Return torch's contexts for selective checkpointing, with a looser check of the second run.

    Only the operators that the policy could save must be the same in both runs of a block. torch counts all
    of them, and an FSDP unit inside the block does other things the second time.
    """
    first, second = checkpoint.create_selective_checkpoint_contexts(policy)
    if not torch.compiler.is_compiling():
        second.__class__, second.keepable = _SecondRun, keepable
    return first, second


class _SecondRun(checkpoint._CachedTorchDispatchMode):
    keepable: Callable[[Any], bool]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.keepable(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def tensors_in(nested: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dictionaries."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    """Return nested tuples, lists and dictionaries with `function` applied to each tensor in them."""
    return tree_map_only(Tensor, function, nested)


def compile_through_side_effects() -> None:
    """Let a recomputed block compile although it sets a global, as transformers' attention does."""
    import torch._dynamo.config as dynamo

    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def seconds_compiling() -> float:
    """Return the time that this process has spent in torch.compile, the backward graphs included."""
    utilities = sys.modules.get("torch._dynamo.utils")
    spent = utilities.cumulative_time_spent_ns if utilities else {}
    return (spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e9


def allow_shapes(count: int) -> None:
    """Raise the compiler's limit on graphs for one function, so that it compiles `count` batch shapes."""
    import torch._dynamo.config as dynamo

    dynamo.recompile_limit = max(dynamo.recompile_limit, 8 * count)
    dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, 8 * count)


def uncompiled_on_failure() -> AbstractContextManager[Any]:
    """Return a context in which code that fails to compile runs eagerly, with a warning."""
    import torch._dynamo

    return torch._dynamo.config.patch(suppress_errors=True)


def inductor_backend(options: dict[str, Any] | None) -> Callable[..., Any]:
    """Return torch.compile's default backend, made to compile the backward graph with the forward one.

    By default it is compiled in the first backward pass, when it is too late to fall back to eager mode.
    """
    import torch._functorch.config as functorch

    inductor = torch._TorchCompileInductorWrapper(None, options, False)
    return functorch.patch(force_non_lazy_backward_lowering=True)(inductor.__call__)


def compiler_control_flow() -> tuple[type[Exception], ...]:
    """Return the exceptions by which a backend asks Dynamo to trace again or to skip a frame."""
    from torch._dynamo import exc

    return exc.RestartAnalysis, exc.SkipFrame


def compile_data_dependent_shapes() -> None:
    """Keep an operator whose output size depends on the data inside the graph, instead of breaking it."""
    import torch._dynamo.config as dynamo

    dynamo.capture_dynamic_output_shape_ops = True
    # Under selective recomputation, torch 2.11 saves the check that such a size is not negative for the
    # backward graph, and Inductor then refuses that graph.
    dynamo.do_not_emit_runtime_asserts = torch.__version__ < "2.13"


def is_traced(tensor: Tensor) -> bool:
    """Return whether a fake tensor belongs to the compiler, which can give it symbolic sizes."""
    return isinstance(tensor, FakeTensor) and tensor.fake_mode.shape_env is not None


def mark_rows_dynamic(*tensors: Tensor) -> None:
    """Have the compiler make one graph for any size of these tensors' first dimension."""
    import torch._dynamo

    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def async_tp_options(before: Callable[[torch.fx.Graph], None]) -> dict[str, Any]:
    """Return torch.compile's options for Inductor's asynchronous TP pass, with `before` run ahead of it."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Before(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            before(graph)

        def uuid(self) -> bytes:  # for Inductor's cache
            return get_hash_for_files((before.__code__.co_filename,))

    return {"_micro_pipeline_tp": True, "post_grad_custom_pre_pass": Before()}


def enable_symmetric_memory(group: dist.ProcessGroup) -> None:
    """Enable symmetric memory for a group. It is deprecated, but Inductor skips the group without it."""
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        enable_symm_mem_for_group(group.group_name)


def reduce_unused_parameters(root: torch.nn.Module, on_use: Callable[[torch.nn.Parameter], None]) -> None:
    """Make FSDP reduce zeros for a missing gradient, and call `on_use` for each one that is computed.

    torch's own switch for the first is missing from 2.11, mixes dtypes as it accumulates, and reports
    nothing.
    """
    watched: set[Tensor] = set()

    def post_forward(group: Any, original: Callable[..., Any], *args: Any) -> Any:
        for held in group.fsdp_params:
            whole = held._unsharded_param
            if whole.requires_grad and whole not in watched:
                watched.add(whole)
                whole.register_post_accumulate_grad_hook(lambda _, held=held: on_use(held.sharded_param))
        return original(*args)

    def post_backward(group: Any, original: Callable[..., Any], *args: Any) -> Any:
        for held in group.fsdp_params:
            whole: Any = getattr(held, "_unsharded_param", None)
            if whole not in watched:
                continue
            if whole.grad is None and held.unsharded_accumulated_grad is None:
                whole.grad = _zero_gradient(whole)
            for gradient in (whole.grad, held.unsharded_accumulated_grad):
                # DTensor's cache may have given it an earlier run's equal mesh, whose groups are others.
                if isinstance(gradient, DTensor):
                    gradient._spec = replace(gradient._spec, mesh=whole.device_mesh)
        return original(*args)

    for module in root.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                group.post_forward = partial(post_forward, group, group.post_forward)
                group.post_backward = partial(post_backward, group, group.post_backward)


def move_fsdp_hooks(unit: torch.nn.Module, block: torch.nn.Module) -> None:
    """Gather and release an FSDP unit around the block that contains it, and not around its own call."""
    state: Any = unit._get_fsdp_state()  # type: ignore[operator]
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    block.register_forward_pre_hook(state._pre_forward, with_kwargs=True)
    block.register_forward_hook(state._post_forward, prepend=True)


def gather_without_cast(unit: Any, suffix: str) -> None:
    """Exempt an FSDP unit's parameters whose names end in `suffix` from its mixed precision."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    group = unit._get_fsdp_state()._fsdp_param_group
    for parameter in group.fsdp_params if group else ():
        if parameter._module_info.param_name.endswith(suffix):
            parameter.init_dtype_attrs(MixedPrecisionPolicy())
            parameter.init_dtype_attrs = lambda policy: None


def _zero_gradient(parameter: Any) -> Tensor:
    """Return a zero gradient. Under TP, that of a replicated parameter is a partial sum."""
    zeros = torch.zeros(local_shape(parameter), dtype=parameter.dtype, device=parameter.device)
    if not isinstance(parameter, DTensor):
        return zeros
    placements = [Partial() if place.is_replicate() else place for place in parameter.placements]
    return DTensor.from_local(
        zeros, parameter.device_mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group_name: str) -> Tensor:
    """Send `sent[r]` rows to rank r, and return those received. Unlike the public one, it compiles."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_to_all_single(rows, received, sent, group_name))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Make `forward(module, ...)` the forward method of this one module.

    Dynamo guards on the id of a `partial` or of an `always_call` hook, and so would compile every block anew.
    """
    module.forward = MethodType(forward, module)


@cache
def why_not_compile(device: torch.device) -> str | None:
    """Compile and run a small kernel on the device. Return what went wrong, or None."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        return first_line(error)
    return None
