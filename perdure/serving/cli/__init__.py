"""The `perdure` command."""


def main() -> None:
    # The demo's workers live in this package too, and start sooner without typer and rich.
    from perdure.serving.cli.app import app

    app(prog_name="perdure")
