import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.common.errors import UsageError
from launcher.config.mesh import DIMENSIONS, MeshConfig, MeshShape
from launcher.parallel.pipeline import balance_stages

HSDP = MeshConfig(replicate="auto")
HSDP_CP = MeshConfig(replicate="auto", cp="auto")


@pytest.mark.parametrize(
    ("config", "world", "per_node", "shape"),
    [
        (HSDP_CP, 8, 8, (2, 2, 2)),
        (HSDP_CP, 4, 4, (1, 2, 2)),
        (HSDP_CP, 2, 2, (1, 1, 2)),
        (HSDP_CP, 3, 3, (1, 3, 1)),
        (HSDP_CP, 1, 1, (1, 1, 1)),
        (HSDP_CP, 64, 8, (8, 4, 2)),
        (HSDP, 4, 4, (2, 2, 1)),
        (HSDP, 24, 8, (3, 8, 1)),
        (HSDP, 2, 1, (2, 1, 1)),
        (MeshConfig(shard=1, cp="auto"), 8, 8, (1, 1, 8)),
    ],
)
def test_presets_fit_the_world(config, world, per_node, shape):
    assert config.fit(world, per_node) == MeshShape(*shape)


def test_an_impossible_degree_names_the_possible_ones():
    with pytest.raises(UsageError, match=r"^mesh.cp=3 does not divide 8 processes; use 1, 2, 4 or 8.$"):
        MeshConfig(cp=3).fit(8)


@given(
    degrees=st.fixed_dictionaries(
        {name: st.sampled_from(["auto", "auto", 1, 1, 2, 3]) for name in DIMENSIONS}
    ),
    nodes=st.integers(1, 6),
    per_node=st.sampled_from([1, 2, 4, 6, 8]),
)
def test_a_fit_uses_every_process_and_keeps_every_number(degrees, nodes, per_node):
    world, fixed = nodes * per_node, {name: n for name, n in degrees.items() if n != "auto"}
    product = MeshShape(**fixed).size
    if world % product or (len(fixed) == len(degrees) and product != world):
        with pytest.raises(UsageError):
            MeshConfig(**degrees).fit(world, per_node)
    else:
        shape = MeshConfig(**degrees).fit(world, per_node)
        assert shape.size == world
        assert fixed.items() <= vars(shape).items()


@given(stages=st.integers(2, 8), spare=st.integers(0, 70), head=st.floats(0, 12))
def test_stages_hold_every_block_once_at_an_even_cost(stages, spare, head):
    blocks = stages + spare
    spans = balance_stages(blocks, head, stages)
    assert [block for span in spans for block in span] == list(range(blocks))
    assert all(spans[:-1])
    costs = [*map(len, spans[:-1]), len(spans[-1]) + head]
    assert max(costs) <= max(head, (blocks + head) / stages + 1.5)
