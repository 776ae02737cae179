"""The `fp4gemm` command. Each subcommand imports what is slow or optional only when it runs."""

from typing import Any

import typer
from typer.core import TyperGroup

from fp4gemm.cli.bench import bench
from fp4gemm.cli.convert import convert
from fp4gemm.cli.doctor import doctor
from fp4gemm.cli.profile import profile
from fp4gemm.cli.report import report
from fp4gemm.cli.routes import routes_app
from fp4gemm.cli.run import run
from fp4gemm.cli.submission import submission_app
from fp4gemm.cli.tune import tune


class OneLineErrors(TyperGroup):
    """The library raises these errors for bad input, with messages written to stand without a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError) as error:
            if ctx.params["traceback"]:
                raise
            named = isinstance(error, OSError) and error.filename
            typer.echo(f"error: {f'{error.filename}: {error.strerror}' if named else error}", err=True)  # type: ignore[union-attr]
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=OneLineErrors, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in run, profile, bench, tune, report, convert, doctor:
    app.command()(command)
app.add_typer(routes_app, name="routes")
app.add_typer(submission_app, name="submission")


@app.callback()
def options(traceback: bool = typer.Option(False, "--traceback", help="Show where an error arose.")) -> None:
    """MXFP4 linear and MoE layers, routed to the best kernel for each GPU and shape."""


def main() -> None:
    app(prog_name="fp4gemm")
