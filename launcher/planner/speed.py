"""Estimates of a step's traffic and time. The time is good for ranking strategies and little more."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from launcher.planner.strategy import Count, StageParameters, Strategy

# Assumptions, none of them measured.
_EFFICIENCY = 0.6  # the share of the nominal rate that a step of large matmuls reaches
_HALF_SPEED_SIDE = 128  # a matmul with a side this short runs at half that rate
_BANDWIDTH = 0.8  # the share of a link's nominal rate that a collective reaches
_HOP_SECONDS = 5e-6
_OVERLAP = 0.8  # the share of prefetched traffic that a GPU hides behind its compute, at most
_HOST_LINK = 20e9  # bytes a second between a GPU and its host
_HOST_UPDATES = 5e8  # parameters a second that an offloaded optimizer updates


@dataclass(frozen=True)
class Speed:
    """The time of one step on the slowest pipeline stage, and the bytes that one device sends in it."""

    seconds: float
    inside_nodes: int
    between_nodes: int


@dataclass(frozen=True)
class _Traffic:
    """The bytes that one rank sends in a step, within a group of `size` ranks that lie `stride` apart."""

    size: int
    stride: int
    sent: float
    calls: float
    overlaps: bool  # with compute
    collective: bool = True  # False: point to point, so what leaves a node goes over one link


def estimate_speed(strategy: Strategy) -> Speed:
    return max(
        (_stage_speed(strategy, stage) for stage in strategy.stages()), key=lambda speed: speed.seconds
    )


def _stage_speed(strategy: Strategy, stage: StageParameters) -> Speed:
    cluster, shape, count = strategy.traces.cluster, strategy.shape, strategy.micro_shape.count
    kinds = Counter(strategy.traces.kinds[block] for block in stage.blocks)
    compute = _compute_seconds(strategy, stage, kinds)
    inside = between = exposed = hidden = 0.0
    for traffic in _step_traffic(strategy, stage, kinds):
        if traffic.size == 1:
            continue
        in_one_node = (
            shape.size <= cluster.per_node or cluster.per_node % (traffic.size * traffic.stride) == 0
        )
        leaving = on_network = 0.0
        if not in_one_node:
            leaving = traffic.sent / max(1, min(traffic.size, cluster.per_node // traffic.stride))
            on_network = leaving if traffic.collective else traffic.sent
        inside, between = inside + traffic.sent - leaving, between + leaving
        seconds = max((traffic.sent - leaving) / cluster.gpu.link, on_network / cluster.gpu.network)
        seconds = seconds / (1e9 * _BANDWIDTH) + traffic.calls * (traffic.size - 1) * _HOP_SECONDS
        if traffic.overlaps and cluster.is_gpu:
            hidden += seconds
        else:
            exposed += seconds

    hidden += 2 * count * sum(n * strategy.offloaded_bytes(kind) for kind, n in kinds.items()) / _HOST_LINK
    if strategy.teacher and strategy.config.teacher.offload:
        hidden += strategy.teacher.gathered_per_step(strategy) / strategy.shards / _HOST_LINK
    busy = compute + exposed + hidden - min(_OVERLAP * hidden, compute)
    bubble = (shape.pp - 1) / (count * strategy.stages_per_rank)
    return Speed(busy * (1 + bubble) + _offload_seconds(strategy, stage), round(inside), round(between))


def _compute_seconds(strategy: Strategy, stage: StageParameters, kinds: Counter[int]) -> float:
    traces, head, extra = strategy.traces, stage.head, strategy.traces.extra_forward_passes
    flops = (4 + 2 * extra) * head.total + 2 * head.trained
    if stage.is_last:
        flops += (
            traces.outside_blocks().flops + extra * traces.outside_blocks().forward_flops
        ) / strategy.shape.tp
    keys_seen = (
        traces.spec.attention_pairs(np.arange(strategy.micro_shape.length)) / strategy.micro_shape.length
    )
    for kind, blocks in kinds.items():
        trace = strategy.block(kind)
        # The backward pass is five matmuls to the forward's two.
        attention = 4 * trace.query_width * keys_seen * (trace.attention_passes + extra + 2.5)
        flops += blocks * (trace.flops + extra * trace.forward_flops + attention)
    if strategy.teacher:
        flops += strategy.teacher.flops_per_token / strategy.shape.tp / strategy.shape.pp
    rate = _EFFICIENCY * traces.cluster.peak_flops(traces.dtype)
    shortness = 1 / strategy.tokens + strategy.shape.tp / max(1, traces.spec.width)
    moe = traces.spec.moe
    if moe:  # an expert's matmul has only the tokens that are routed to it
        routed = strategy.tokens / strategy.shape.tp * moe.active * strategy.shape.ep / moe.experts
        shortness += 0.5 / routed
    return flops * strategy.tokens * strategy.micro_shape.count / rate * (1 + _HALF_SPEED_SIDE * shortness)


def _fsdp_rounds(strategy: Strategy) -> tuple[float, int]:
    """Return how often in a step FSDP gathers the weights, and how often it reduces their gradients."""
    count, policy = strategy.micro_shape.count, strategy.reshard_policy
    forwards = 1 + strategy.traces.extra_forward_passes
    gathers, reductions = (forwards + 1) * count, count
    if strategy.shape.pp > 1:
        gathers, reductions = forwards * count + 1, 1
    if policy.reshard_after_forward is False:
        gathers = forwards  # an extra pass has other weights
    if policy.whole_gradients:
        reductions = 1
    return gathers, reductions


def _step_traffic(strategy: Strategy, stage: StageParameters, kinds: Counter[int]) -> Iterator[_Traffic]:
    shape, shards, count, units = (
        strategy.shape,
        strategy.shards,
        strategy.micro_shape.count,
        len(stage.layers) + 1,
    )
    gathers, reductions = _fsdp_rounds(strategy)
    moe, extra = strategy.traces.spec.moe, strategy.traces.extra_forward_passes

    def fsdp_bytes(count: Count) -> float:
        return (
            strategy.gathered_bytes(count) * gathers + count.trained * strategy.reduce_itemsize * reductions
        )

    dense, ways = fsdp_bytes(strategy.without_experts(stage).everything), strategy.expert_shards
    yield _Traffic(shards, shape.tp, dense * (1 - 1 / shards), units * (gathers + reductions), overlaps=True)
    if strategy.teacher:
        sent = strategy.teacher.gathered_per_step(strategy) * (1 - 1 / shards)
        yield _Traffic(shards, shape.tp, sent, units * count, overlaps=True)
    if moe:
        experts = (fsdp_bytes(stage.everything) - dense) * (1 - 1 / ways)
        yield _Traffic(ways, shape.ep, experts, units * (gathers + reductions), overlaps=True)
        # Each pass sends every token to its experts and back.
        passes = extra + (2 if strategy.config.recompute.mode == "none" else 3)
        calls = 2 * passes * count * len(stage.blocks) * len(moe.layers) // len(strategy.partition.blocks)
        routed = calls * strategy.hidden_bytes * moe.active * (1 - 1 / shape.ep)
        yield _Traffic(shape.ep, 1, routed, calls, overlaps=False, collective=False)
    gradients = strategy.stored(stage).everything.trained * strategy.reduce_itemsize
    replicated = 2 * gradients / shards * (1 - 1 / shape.replicate)
    yield _Traffic(shape.replicate, shards * shape.tp, replicated, 2 * units, overlaps=True)
    piped = strategy.transfers(stage) * (1 + extra / 2) * strategy.hidden_bytes
    yield _Traffic(shape.pp, shape.size // shape.pp, piped, 0, overlaps=True, collective=False)

    # A block gathers its input twice and scatters its output twice, in each pass.
    calls = count * len(stage.blocks) * 4 * (extra + (2 if strategy.config.recompute.mode != "full" else 3))
    yield _Traffic(shape.tp, 1, calls * strategy.hidden_bytes * (shape.tp - 1), calls, overlaps=False)

    for kind, blocks in kinds.items():
        trace, tokens = strategy.block(kind), count * blocks * strategy.tokens
        passes = trace.attention_passes + extra + 1
        if strategy.config.mesh.cp_method == "ring":  # for one long document; the keys' gradients return
            sent = tokens * trace.kv_width * (passes + 1) * (shape.cp - 1) * strategy.itemsize
            yield _Traffic(shape.cp, shape.tp, sent, count * blocks * (passes + 1), True, collective=False)
        else:
            sent = tokens * passes * (2 * trace.query_width + trace.kv_width) * strategy.itemsize
            yield _Traffic(shape.cp, shape.tp, sent * (1 - 1 / shape.cp), count * blocks * passes * 4, False)


def _offload_seconds(strategy: Strategy, stage: StageParameters) -> float:
    """Return the time that offloading the parameters adds: the copies, and the update on the host."""
    if not strategy.config.offload.parameters:
        return 0
    (gathers, reductions), count = _fsdp_rounds(strategy), strategy.stored(stage).everything
    copied = 4 * (count.total * gathers + count.trained * reductions)
    return (copied / _HOST_LINK + count.trained / _HOST_UPDATES) / strategy.shards
