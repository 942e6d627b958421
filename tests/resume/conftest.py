import pytest

from tests.support.released import unpacked


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """The folder of a released commit's run, which the test names as ARCHIVE/RUN."""
    return unpacked(request.param, tmp_path, monkeypatch)
