from typer.testing import CliRunner

from fp4gemm.cli import app


def check(path, *options):
    result = CliRunner().invoke(app, ["submission", "check", str(path), *options], catch_exceptions=False)
    return result.exit_code, result.output


def edited(path, *changes):
    """A built file's text, with each (old, new) text replaced."""
    source = path.read_text(encoding="utf-8")
    for old, new in changes:
        assert source.count(old) == 1, f"the file has {old!r} {source.count(old)} times"
        source = source.replace(old, new)
    return source
