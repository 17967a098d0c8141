import uuid

import pytest


@pytest.fixture
def cache_tag():
    """Makes the compiler's caches of graphs cold, and keeps its slow C++ builds."""
    return uuid.uuid4().hex
