"""The report, for people."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from smartmoe.report.summary import Row
from smartmoe.report.timeline import KINDS
from smartmoe.text import printable

TIMES = {"comm_ms": "comm ms", "overlap": "hidden", "exposed_ms": "exposed ms"}
DEVICES = {"name": "device"} | TIMES | {"hidden_ms": "hidden ms", "compute_ms": "compute ms", "kernel_ms": "kernels ms"}
DEVICES |= {"load": "load"}
LAYERS = {"layer": "layer", "module": "module", "pass": "pass", "calls": "calls", "chunks": "chunks"} | TIMES
LAYERS |= {"slowest": "slowest", "load": "load"}
OTHER = {"name": "other communication", "calls": "calls"} | TIMES
WORDS = ("name", "module", "pass", "slowest")
MOST_ROWS = 9


def show(summary: dict[str, list[Row]], console: Console) -> None:
    for run in summary["runs"]:
        rows = {key: [row for row in every if row["run"] == run["run"]] for key, every in summary.items()}
        console.print(_text(run["name"], "bold"), soft_wrap=True)
        _show_verdict(run, rows, console)
        _show_tables(run, rows, console)
        for note in rows["notes"]:
            console.print(_text(f"Note: {note['note']}", "dim"))
        if run is not summary["runs"][-1]:
            console.print()


def _show_verdict(run: Row, rows: dict[str, list[Row]], console: Console) -> None:
    hidden = f"{run['overlap']:.0%} of the communication is hidden."
    for step in rows["steps"]:
        time, saving, count = step["step_ms"], step["hiding_saves_ms"], step["micro_batches"]
        batches = f" of {count} {'interleaved ' * step['interleaved']}micro-batches" if count > 1 else ""
        parts = f"{_ms(step['compute_ms'])} of compute, {_ms(step['exposed_ms'])} of exposed communication"
        console.print(_text(f"A step{batches} takes {_ms(time)}: {parts}."))
        hidden += f" Hiding the rest would save {_ms(saving)} ({saving / time:.0%})."
    console.print(_text(hidden + (f" The slowest is {run['slowest']}." if run["slowest"] else "")))
    console.print()
    for cause in rows["advice"]:
        cost = f"{_ms(cause['exposed_ms'])} {'a step' if rows['steps'] else 'per device'}"
        console.print(_text(f"Likely cause: {cause['cause']} ({cost})", "yellow"))
        for paragraph in cause["finding"], f"What to do: {cause['advice']}":
            console.print(Padding.indent(_text(paragraph), 2))
    if not rows["advice"]:
        console.print(_text("What to do: Nothing about the communication stands out.", "green"))


def _show_tables(run: Row, rows: dict[str, list[Row]], console: Console) -> None:
    """Long tables keep their totals, and the rows that matter most."""
    devices, layers = rows["devices"], rows["layers"]
    total = [run | {"name": "all"}] if len(devices) > 1 else []
    passes = [_all_layers(layers, kind) for kind in KINDS if any(row["pass"] == kind for row in layers)]
    console.print()
    console.print(_text("Over the whole trace" + "".join(f" (steps: {row['steps']})" for row in rows["steps"]) + ":"))
    for columns, table, key, totals in (
        (DEVICES, devices, "compute_ms", total),
        (LAYERS, layers, "exposed_ms", passes if len(layers) > MOST_ROWS else []),
        (OTHER, rows["other"], "exposed_ms", []),
    ):
        kept = sorted(sorted(range(len(table)), key=lambda row: -table[row][key])[:MOST_ROWS])
        if table:
            console.print()
            console.print(_table(columns, [table[row] for row in kept] + totals, console), crop=False)
        if len(kept) < len(table):
            console.print(_text(f"--json has {len(table) - len(kept)} more rows, with less {columns[key]}.", "dim"))


def _all_layers(layers: list[Row], kind: str) -> Row:
    keys = "calls", "comm_ms", "hidden_ms", "exposed_ms"
    sums = {key: sum(row[key] for row in layers if row["pass"] == kind) for key in keys}
    return sums | {"layer": "all", "pass": kind, "overlap": sums["hidden_ms"] / (sums["comm_ms"] or 1)}


def _ms(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} ms"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)  # names come from files, and must not be read as markup


def _table(columns: dict[str, str], rows: list[Row], console: Console) -> Table:
    """It keeps its full width on a narrow console, which would otherwise fold every name and number."""
    columns = {key: heading for key, heading in columns.items() if any(row.get(key) is not None for row in rows)}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for key, heading in columns.items():
        table.add_column(heading, justify="left" if key in WORDS else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_text(_cell(key, row.get(key))) for key in columns))
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    return table


def _cell(key: str, value: object) -> str:
    if value is None:
        return "-"
    if key == "overlap":
        return f"{value:.2%}"
    if key == "load":
        return f"{value:.2f}"
    return f"{value:.3f}" if key.endswith("_ms") else str(value)
