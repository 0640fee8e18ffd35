"""Building a sharded model from a config, and loading its weights, for training and for evaluation."""

from functools import partial

from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.weights import load_parameters
from launcher.common.progress import working
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.modeling.build import Build, build_spec
from launcher.objectives.teacher import Teacher
from launcher.parallel.fsdp import device_memory
from launcher.parallel.mesh import Mesh
from launcher.parallel.world import World
from launcher.train.init_from import load_stage
from launcher.train.model import ShardedModel, shard_model


def fit_mesh(config: Config, world: World) -> MeshShape:
    return config.mesh.fit(world.size, world.per_node)


def load_weights(
    model: ShardedModel, checkpoint: Checkpoint | None, init_from: Checkpoint | None = None
) -> None:
    """Load the weights from this run's `checkpoint`, else from another run's, else from the spec.

    The objective's state is restored or begun with them. Collective.
    """
    if init_from and not checkpoint:
        load_stage(model.parameters, model.spec, model.config, init_from, model.buffers(), model.mesh)
    else:
        load_parameters(model.parameters, model.spec, checkpoint, model.buffers(), model.mesh)
    if checkpoint:
        checkpoint.load_states(model.objective.states())
    else:
        model.objective.begin()
    model.objective.load_frozen_weights()


def build_model(
    config: Config,
    world: World,
    shape: MeshShape,
    vocab_size: int,
    build: Build = build_spec,
    teacher: Teacher | None = None,
) -> ShardedModel:
    """Return the config's model on a mesh of that shape, with its weights not yet loaded. Collective."""
    with working():
        spec = world.run_and_sync_errors(partial(build, config, vocab_size))
        world.run_and_sync_errors(lambda: spec.identity)  # which reads files, and is kept
    if spec.moe:
        shape = config.mesh.with_experts(shape, spec.moe.experts)
    mesh = Mesh(shape, world)
    return world.run_and_sync_errors(partial(shard_model, spec, config, mesh, device_memory(world), teacher))
