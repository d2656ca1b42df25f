import pytest

from tests.training.runs import counting_table


@pytest.fixture
def counting(tmp_path):
    return counting_table(tmp_path / "counting.lance")
