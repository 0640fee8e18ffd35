import pytest

import launcher
from tests.train.runs import train

TRAINED = "seed=1 train.steps=100 train.seq_len=96 optim.lr=0.007 model.init_std=0.1 schedule.warmup=2"
KEPT = "eval.every=50 checkpointing.every=50"


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A run that has learnt the corpus's words and that its documents end, and its export."""
    root = tmp_path_factory.mktemp("trained")
    (outcome,) = train(corpus, f"run.dir={root}/run {TRAINED} {KEPT}")
    assert outcome.value.status == "completed"
    return root / "run", launcher.export(root / "run", root / "export")
