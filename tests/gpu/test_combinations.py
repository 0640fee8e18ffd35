import pytest

from tests.gpu.combinations import check


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 16])
def test_random_runs_equal_one_process_or_are_refused(first, tmp_path):
    assert len(check(range(first, first + 16), tmp_path)) < 6
