import pytest

from tests.models.families import save_family
from tests.models.zoo import EXACT, save_model


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """The folder of each architecture."""
    root = tmp_path_factory.mktemp("zoo")
    folders = {kind: save_model(root / kind, kind) for kind in EXACT}
    return folders | {"biased": save_model(root / "biased", "llama", attention_bias=True)}


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """Each is saved when it is first asked for."""
    root = tmp_path_factory.mktemp("families")

    class Folders(dict):
        def __missing__(self, kind):
            return self.setdefault(kind, save_family(root / kind, kind))

    return Folders()
