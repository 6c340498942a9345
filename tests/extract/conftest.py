import pytest
import tiny


@pytest.fixture
def net():
    return tiny.model()


@pytest.fixture
def tok():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A saved tiny Llama with a chat template."""
    return tiny.save(tmp_path_factory.mktemp("checkpoint") / "tiny", chat=tiny.CHAT)
