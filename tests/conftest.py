import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=1000)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    """The directory with `zoo/` (real exports) and `expected/` (values from other tools)."""
    directory = os.environ.get("SYNERGY_REFERENCE")
    if not directory:
        pytest.skip("SYNERGY_REFERENCE doesn't name a directory of reference models")
    return Path(directory).resolve()
