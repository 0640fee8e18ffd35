"""What a teacher adds to a strategy's memory and time. It only runs forward, so counting is enough."""

from launcher.config.mesh import MeshShape
from launcher.objectives.teacher import Teacher, about_teacher
from launcher.parallel.fsdp import ReshardPolicy
from launcher.planner.strategy import Count, Partition, StageParameters, Strategy
from launcher.train.model import check_techniques


class TeacherCosts:
    def __init__(self, teacher: Teacher) -> None:
        self.teacher, self.size = teacher, teacher.size
        self.spec = spec = teacher.without_head(1)
        self.partition = Partition(spec, teacher.config)
        self.head_size = sum(shape.numel() for shape in teacher.head_shapes.values())
        pairs = spec.flops_per_token(teacher.config.train.seq_len, teacher.flops) - teacher.flops.per_token
        self.flops_per_token = teacher.flops.forward_per_token + pairs / 3
        matrices = [p for block in self.partition.blocks[-1:] for p in block.parameters() if p.ndim > 1]
        inner = max(
            (max(p.shape[-2:]) * (spec.experts_per_token or 1) ** (p.ndim - 2) for p in matrices), default=0
        )
        self.live_values = 3 * inner + 4 * spec.width  # for each token, in the feed-forward layer

    def check(self, shape: MeshShape) -> None:
        """Raise the error that the trainer would for a mesh that the teacher cannot take."""
        with about_teacher(self.teacher.name):
            self.partition.stages(1, shape.pp)
            check_techniques(self.spec, self.teacher.config, shape)

    def resident_bytes(self, strategy: Strategy, has_head: bool) -> float:
        """Return the bytes of its weights that stay on a device."""
        head = has_head * self.head_size * strategy.itemsize / strategy.shape.tp
        return head + (0 if self._is_offloaded(strategy) else self._shard_bytes(strategy))

    def hidden_bytes(self, strategy: Strategy) -> float:
        """Return the bytes on a device of the hidden states that wait for the loss."""
        is_parked = strategy.traces.cluster.is_gpu and strategy.shape.pp == 1
        return self._hidden_bytes(strategy) / (strategy.micro_shape.count if is_parked else 1)

    def host_bytes(self, strategy: Strategy) -> float:
        parked = self._hidden_bytes(strategy) - self.hidden_bytes(strategy)
        return parked + (self._shard_bytes(strategy) if self._is_offloaded(strategy) else 0)

    def pass_bytes(self, strategy: Strategy) -> float:
        """Return the bytes that its pass takes for a while, before the student's begins."""
        stage = self._largest_stage(strategy, strategy.shape.ep)
        block = max((strategy.gathered_bytes(layer.unit) for layer in stage.layers), default=0)
        gathered = strategy.gathered_bytes(stage.root) + block * (1 if strategy.shards == 1 else 3)
        if self._stays_gathered(strategy):
            gathered = strategy.gathered_bytes(stage.everything) + 2 * block
        values = strategy.tokens * self.live_values / strategy.shape.tp + self.partition.largest_quantized
        return gathered + values * strategy.itemsize

    def gathered_per_step(self, strategy: Strategy) -> float:
        """Return the bytes of weights that FSDP gathers in a step."""
        times = 1 if self._stays_gathered(strategy) else strategy.micro_shape.count
        return times * strategy.gathered_bytes(self._largest_stage(strategy, strategy.shape.ep).everything)

    def _stays_gathered(self, strategy: Strategy) -> bool:
        config, size, memory = self.teacher.config, self.partition.size, strategy.traces.cluster.memory
        policy = ReshardPolicy.choose(config, strategy.shape, size, memory, self.partition.expert_size)
        return strategy.shards > 1 and policy.reshard_after_forward is False

    def _is_offloaded(self, strategy: Strategy) -> bool:
        return strategy.config.teacher.offload and strategy.traces.cluster.is_gpu

    def _shard_bytes(self, strategy: Strategy) -> float:
        stored: Count = self._largest_stage(strategy, strategy.shape.tp).everything
        return strategy.gathered_bytes(stored) / strategy.shards

    def _hidden_bytes(self, strategy: Strategy) -> float:
        return strategy.micro_shape.count * strategy.tokens * self.spec.width * strategy.itemsize

    def _largest_stage(self, strategy: Strategy, expert_ways: int) -> StageParameters:
        stages = self.partition.stages(strategy.shape.tp, strategy.shape.pp, expert_ways)
        return max(stages, key=lambda stage: stage.everything.total)
