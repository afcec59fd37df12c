import collections
import contextlib
import random

import pytest

from tests import s3, soak


@pytest.mark.compiled("processes-True")
@pytest.mark.parametrize(
    ("kind", "remote"), [("processes", True), ("classifier", False), ("ensemble", False)]
)
def test_a_run_that_is_killed_again_and_again_ends_bit_identical(kind, remote, tmp_path):
    tally, (expected, order) = collections.Counter(), soak.attempt(kind, None)
    with s3.server(soak.flaky(tally)) if remote else contextlib.nullcontext() as endpoint:
        folder = "s3://runs/killed" if remote else str(tmp_path)
        assert soak.survive(kind, folder, endpoint, order, random.Random(kind), tally) == expected
    assert tally["SIGKILL"]
    assert tally["SIGTERM"]
    assert tally["store errors"] or not remote
    assert not tally["lost despite notice"]
