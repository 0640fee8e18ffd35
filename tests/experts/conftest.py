import pytest

from tests.experts.cases import FAMILIES
from tests.models.zoo import save_model


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {kind: save_model(root / kind, kind, **settings) for kind, settings in FAMILIES.items()}
