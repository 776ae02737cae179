import pytest

from fp4gemm.tools.leaderboard.boards import BOARDS
from fp4gemm.tools.leaderboard.bundle import build_submission


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Each board's built file, by the board's key."""
    folder = tmp_path_factory.mktemp("built")
    for key, board in BOARDS.items():
        (folder / f"{key}.py").write_bytes(build_submission(board).encode())
    return {key: folder / f"{key}.py" for key in BOARDS}
