import pytest

import fp4gemm


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Writes gfx950 linear rows, from line 4, to t.yaml in the working folder."""

    def write(*rows, name="t.yaml", op="linear"):
        path = tmp_path / name
        path.write_text(f"version: 1\ngfx950:\n  {op}:\n" + "".join(f"    - {{{row}}}\n" for row in rows))
        return path.relative_to(tmp_path)

    monkeypatch.chdir(tmp_path)
    yield write
    fp4gemm.reload_routes()
