import pytest

from fp4gemm.tools.leaderboard.boards import BOARDS
from fp4gemm.tools.leaderboard.bundle import build_submission
from tests.leaderboard.invoke import check


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Each board's built file, by the board's key."""
    folder = tmp_path_factory.mktemp("built")
    for key, board in BOARDS.items():
        (folder / f"{key}.py").write_bytes(build_submission(board).encode())
    return {key: folder / f"{key}.py" for key in BOARDS}


@pytest.fixture
def check_source(tmp_path):
    def check_source(source, *options):
        (tmp_path / "my entry.py").write_bytes(source.encode())
        return check(tmp_path / "my entry.py", "--simulate", "--no-kernelguard", "--jobs", "1", *options)

    return check_source
