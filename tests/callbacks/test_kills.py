import collections
import random

import pytest

from tests import runs, soak


@pytest.mark.slow
@pytest.mark.subprocess
@pytest.mark.parametrize("kind", runs.KINDS)
def test_a_run_that_is_killed_again_and_again_ends_bit_identical(kind, tmp_path):
    tally = collections.Counter()
    assert soak.survive(kind, tmp_path, random.Random(kind), tally) == soak.attempt(kind, None)
    assert tally["kills"]
