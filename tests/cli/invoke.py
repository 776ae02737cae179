import shlex

from typer.testing import CliRunner

from fp4gemm.cli import app


def invoke(command, status=0):
    """What `fp4gemm COMMAND` prints, on both outputs, once it has ended with that status."""
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
