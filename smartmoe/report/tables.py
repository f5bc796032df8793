"""The report, for people."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from smartmoe.report.summary import Row
from smartmoe.text import printable

TIMES = {"comm_ms": "comm ms", "overlap": "hidden", "exposed_ms": "exposed ms"}
DEVICES = {"name": "device"} | TIMES | {"hidden_ms": "hidden ms", "compute_ms": "compute ms", "kernel_ms": "kernels ms"}
LAYERS = {"layer": "layer", "pass": "pass", "calls": "calls", "chunks": "chunks"} | TIMES | {"slowest": "slowest"}
OTHER = {"name": "other communication", "calls": "calls"} | TIMES
WORDS = ("name", "pass", "slowest")


def show(summary: dict[str, list[Row]], console: Console) -> None:
    for run in summary["runs"]:
        rows = {key: [row for row in every if row["run"] == run["run"]] for key, every in summary.items()}
        console.print(_text(run["name"], "bold"), soft_wrap=True)
        total = [run | {"name": "all"}] if len(rows["devices"]) > 1 else []
        for columns, table in (DEVICES, rows["devices"] + total), (LAYERS, rows["layers"]), (OTHER, rows["other"]):
            if table:
                console.print(_table(columns, table), crop=False)
                console.print()
        verdict = f"{run['overlap']:.0%} of the communication is hidden."
        console.print(_text(verdict + (f" The slowest is {run['slowest']}." if run["slowest"] else "")))
        for cause in rows["causes"]:
            console.print(_text(f"Likely cause: {cause['cause']} ({cause['exposed_ms']:.2f} ms per device)", "yellow"))
            for paragraph in cause["finding"], f"What to do: {cause['advice']}":
                console.print(Padding.indent(_text(paragraph), 2))
        for note in rows["notes"]:
            console.print(_text(f"Note: {note['note']}", "dim"))
        if run is not summary["runs"][-1]:
            console.print()


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)  # names come from files, and must not be read as markup


def _table(columns: dict[str, str], rows: list[Row]) -> Table:
    columns = {key: heading for key, heading in columns.items() if any(row[key] is not None for row in rows)}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for key, heading in columns.items():
        table.add_column(heading, justify="left" if key in WORDS else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_text(_cell(key, row[key])) for key in columns))
    return table


def _cell(key: str, value: object) -> str:
    if value is None:
        return "-"
    if key == "overlap":
        return f"{value:.2%}"
    return f"{value:.3f}" if key.endswith("_ms") else str(value)
