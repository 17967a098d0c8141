"""The dumps of NCCL's Flight Recorder."""

import pytest

from tests.flight_recorder.test_real_dumps import JobChecks

pytestmark = pytest.mark.gpu


class TestNccl(JobChecks):
    backend = "nccl"
