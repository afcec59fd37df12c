import pytest

from tests.cluster.launching import finish
from tests.helpers import BACKEND

pytestmark = pytest.mark.cluster


def test_every_worker_reports_a_fault_that_one_has_met(tmp_path):
    overflow = [1, "layer", "norm", [7]]
    expected = [[1, "input", None, [7]], overflow, [1, "gradient", "norm", [7]]]
    expected += [overflow] * (BACKEND != "tensorflow")
    assert finish("diagnosed", "faults", tmp_path) == [expected, expected]
