import pytest

from tests.changing.scripts import killed
from tests.cluster.changed import train
from tests.cluster.launching import finish

pytestmark = pytest.mark.cluster


def test_two_workers_take_over_in_the_middle_of_an_epoch_and_of_an_update(tmp_path):
    killed(lambda kill: train(tmp_path, 1, 4, kill), 6)
    expected = [1 / 4] * 4 + [1 / 2] * 4 + [1 / 8] * 16
    assert finish("changed", "larger", tmp_path) == [expected, expected]
