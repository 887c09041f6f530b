"""The subcommands."""

import typer

from jaxval.cli import listing, outside, probe, replay, run, stored, sweep

app = typer.Typer(
    help="Is this tensor kernel right, on this device?\n\n"
    "Exit status: 0 ok; 1 a kernel failed or errored; "
    "2 bad usage, a missing device or too little judged.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("run")(run.run)
app.command("list")(listing.list_operators)
app.command("replay")(replay.replay)
app.command("show")(stored.show)
app.command("diff")(stored.diff)
app.command("merge")(stored.merge)
app.command("probe")(probe.probe)
app.command("sweep")(sweep.sweep)
app.command("export")(outside.export)
app.command("judge")(outside.judge)
