"""Each layout that people use is read as its authors meant it, or refused with the key that settles it."""

import pytest

from launcher.common.errors import UsageError
from tests.data.layouts import ORDINARY, OTHERS


@pytest.mark.parametrize("layout", ORDINARY + OTHERS, ids=lambda layout: layout.name)
def test_a_layout(tmp_path, caplog, layout):
    if layout.refusal:
        with pytest.raises(UsageError, match=layout.refusal):
            layout.read(tmp_path)
    if layout.meant:
        assert layout.read(tmp_path, **layout.cure or {}) == layout.meant
    if layout in ORDINARY:
        assert not caplog.messages
