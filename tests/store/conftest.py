import shutil

import pytest
import servers
import stored

from cogex.store import remote


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Never changed."""
    return stored.write(tmp_path_factory.mktemp("original") / "toy.zarr")


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "toy.zarr")


@pytest.fixture(autouse=True)
def _contained(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("COGEX_CACHE", raising=False)


@pytest.fixture
def web(tmp_path):
    with servers.web(tmp_path) as server:
        yield server


@pytest.fixture
def s3():
    with servers.s3() as server:
        yield server
