"""The bytes that a step sends, and an estimate of its time that is good for ranking and little more."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from launcher.planner.strategy import Count, Setting, StageShare

# Assumptions, none of them measured.
_EFFICIENCY = 0.6  # the share of the nominal rate that a step of large products reaches
_HALF_SPEED_SIDE = 128  # a product with a side this short runs at half that rate
_BANDWIDTH = 0.8  # the share of a link's nominal rate that a collective reaches
_HOP_SECONDS = 5e-6
_OVERLAP = 0.8  # the share of prefetched traffic that a GPU hides behind its compute, at most
_HOST_LINK = 20e9  # bytes a second between a GPU and its host
_HOST_UPDATES = 5e8  # parameters a second that an offloaded optimizer updates


@dataclass(frozen=True)
class Speed:
    """Of one step, on the slowest pipeline stage. Traffic is the bytes that one device sends."""

    seconds: float
    inside_nodes: int
    between_nodes: int


@dataclass(frozen=True)
class _Flow:
    """Traffic in a group of `size` ranks that lie `stride` apart."""

    size: int
    stride: int
    sent: float
    calls: float
    overlaps: bool
    collective: bool = True  # which spreads what leaves a node over all the group's links there


def estimate_speed(setting: Setting) -> Speed:
    return max((_speed(setting, share) for share in setting.stage_shares()), key=lambda speed: speed.seconds)


def _speed(setting: Setting, share: StageShare) -> Speed:
    cluster, shape, count = setting.traces.cluster, setting.shape, setting.slicing.count
    kinds = Counter(setting.traces.kinds[block] for block in share.blocks)
    compute = _compute_seconds(setting, share, kinds)
    inside = between = exposed = hidden = 0.0
    for flow in _flows(setting, share, kinds):
        if flow.size == 1:
            continue
        at_home = shape.size <= cluster.per_node or cluster.per_node % (flow.size * flow.stride) == 0
        leaving = on_network = 0.0
        if not at_home:
            leaving = flow.sent / max(1, min(flow.size, cluster.per_node // flow.stride))
            on_network = leaving if flow.collective else flow.sent
        inside, between = inside + flow.sent - leaving, between + leaving
        seconds = max((flow.sent - leaving) / cluster.figures.link, on_network / cluster.figures.network)
        seconds = seconds / (1e9 * _BANDWIDTH) + flow.calls * (flow.size - 1) * _HOP_SECONDS
        if flow.overlaps and cluster.is_gpu:
            hidden += seconds
        else:
            exposed += seconds

    hidden += 2 * count * sum(n * setting.parked_bytes(kind) for kind, n in kinds.items()) / _HOST_LINK
    busy = compute + exposed + hidden - min(_OVERLAP * hidden, compute)
    bubble = (shape.pp - 1) / (count * setting.stages_here)
    return Speed(busy * (1 + bubble) + _offload_seconds(setting, share), round(inside), round(between))


def _compute_seconds(setting: Setting, share: StageShare, kinds: Counter[int]) -> float:
    traces, head = setting.traces, share.head
    flops = 4 * head.total + 2 * head.trained
    if share.is_last:
        flops += traces.ends().flops / setting.shape.tp
    keys_seen = traces.spec.attention_pairs(np.arange(setting.slicing.length)) / setting.slicing.length
    for kind, blocks in kinds.items():
        trace = setting.block(kind)
        # The backward pass is five matmuls to the forward's two.
        attention = 4 * trace.query_width * keys_seen * (trace.attention_passes + 2.5)
        flops += blocks * (trace.flops + attention)
    rate = _EFFICIENCY * traces.cluster.peak_flops(traces.dtype)
    shortness = 1 / setting.tokens + setting.shape.tp / max(1, traces.spec.width)
    if moe := traces.spec.moe:  # an expert's product has only the rows that are routed to it
        rows = setting.tokens / setting.shape.tp * moe.active * setting.shape.ep / moe.experts
        shortness += 0.5 / rows
    return flops * setting.tokens * setting.slicing.count / rate * (1 + _HALF_SPEED_SIDE * shortness)


def _rounds(setting: Setting) -> tuple[int, int]:
    """How often in a step FSDP gathers the weights, and how often it reduces their gradients."""
    count, policy = setting.slicing.count, setting.reshard_policy
    gathers, reductions = 2 * count, count
    if setting.shape.pp > 1:
        gathers, reductions = count + 1, 1
    if policy.reshard_after_forward is False:
        gathers = 1
    if policy.whole_gradients:
        reductions = 1
    return gathers, reductions


def _flows(setting: Setting, share: StageShare, kinds: Counter[int]) -> Iterator[_Flow]:
    shape, shards, count, units = setting.shape, setting.shards, setting.slicing.count, len(share.layers) + 1
    gathers, reductions = _rounds(setting)

    def traffic(count: Count) -> float:
        return count.total * setting.itemsize * gathers + count.trained * setting.reduce_itemsize * reductions

    dense, ways = traffic(setting.without_experts(share).everything), setting.expert_shards
    yield _Flow(shards, shape.tp, dense * (1 - 1 / shards), units * (gathers + reductions), overlaps=True)
    if moe := setting.traces.spec.moe:
        experts = (traffic(share.everything) - dense) * (1 - 1 / ways)
        yield _Flow(ways, shape.ep, experts, units * (gathers + reductions), overlaps=True)
        # Each pass sends every token to its experts and back.
        passes = 2 if setting.config.recompute.mode == "none" else 3
        calls = 2 * passes * count * len(share.blocks) * len(moe.layers) // len(setting.shares.blocks)
        routed = calls * setting.hidden_bytes * moe.active * (1 - 1 / shape.ep)
        yield _Flow(shape.ep, 1, routed, calls, overlaps=False, collective=False)
    gradients = setting.stored(share).everything.trained * setting.reduce_itemsize
    replicated = 2 * gradients / shards * (1 - 1 / shape.replicate)
    yield _Flow(shape.replicate, shards * shape.tp, replicated, 2 * units, overlaps=True)
    piped = setting.transfers(share) * setting.hidden_bytes
    yield _Flow(shape.pp, shape.size // shape.pp, piped, 0, overlaps=True, collective=False)

    # A block gathers its input twice and scatters its output twice, in each pass.
    calls = count * len(share.blocks) * 4 * (2 if setting.config.recompute.mode != "full" else 3)
    yield _Flow(shape.tp, 1, calls * setting.hidden_bytes * (shape.tp - 1), calls, overlaps=False)

    for kind, blocks in kinds.items():
        trace, tokens = setting.block(kind), count * blocks * setting.tokens
        passes = trace.attention_passes + 1
        if setting.config.mesh.cp_method == "ring":  # for one long document; the keys' gradients return
            sent = tokens * trace.kv_width * (passes + 1) * (shape.cp - 1) * setting.itemsize
            yield _Flow(shape.cp, shape.tp, sent, count * blocks * (passes + 1), True, collective=False)
        else:
            sent = tokens * passes * (2 * trace.query_width + trace.kv_width) * setting.itemsize
            yield _Flow(shape.cp, shape.tp, sent * (1 - 1 / shape.cp), count * blocks * passes * 4, False)


def _offload_seconds(setting: Setting, share: StageShare) -> float:
    if not setting.config.offload.parameters:
        return 0
    (gathers, reductions), count = _rounds(setting), setting.stored(share).everything
    copied = 4 * (count.total * gathers + count.trained * reductions)
    return (copied / _HOST_LINK + count.trained / _HOST_UPDATES) / setting.shards
