import pytest

from tests.checkpoint.runs import use_small_chunks


@pytest.fixture
def small_chunks(monkeypatch):
    use_small_chunks(monkeypatch)
