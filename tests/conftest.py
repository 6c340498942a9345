import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from cogex.cli import main


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public question sets, which the repository may not hold."""
    folder = os.environ.get("COGEX_TEST_DATA")
    if not folder:
        pytest.skip("COGEX_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def cli():
    """Runs `cogex ...` in this process. An unexpected exception fails the test."""
    return lambda *args: CliRunner().invoke(main, [str(a) for a in args], catch_exceptions=False)
