import pytest

from tests.models.zoo import EXACT, save_model


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """The folder of each architecture."""
    root = tmp_path_factory.mktemp("zoo")
    folders = {kind: save_model(root / kind, kind) for kind in EXACT}
    return folders | {"biased": save_model(root / "biased", "llama", attention_bias=True)}
