"""Figures as text, written the same way in the terminal, the card and the report."""

from collections.abc import Iterable
from typing import Any

from .metrics import Metric


def printable(text: object) -> str:
    """One line, without the characters that steer a terminal or reverse a text."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def joined(words: Iterable[str], last: str = "and") -> str:
    *most, final = words
    return f"{', '.join(most)} {last} {final}" if most else final


def with_unit(label: str, unit: str) -> str:
    return f"{label} [{unit}]" if unit else label


def digits(*values: float) -> int:
    largest = max(map(abs, values))
    return 2 if largest >= 2 else 5 if 0 < largest < 0.002 else 3


def figure(result: dict[str, Any] | None, stderr: bool = True) -> str:
    if result is None or result["value"] is None:
        return "too few items" if result else ""
    places = digits(result["value"], result["stderr"] or 0)
    error = f" ± {result['stderr']:.{places}f}" if stderr and result["stderr"] is not None else ""
    return f"{result['value']:z.{places}f}{error}"


def unchanged(change: dict[str, Any]) -> bool:
    """Up to the rounding of float32."""
    return change["verdict"] == "within noise" and all(abs(change[key]) < 5e-6 for key in ("difference", "low", "high"))


def change(record: dict[str, Any] | None, short: bool = False) -> tuple[str, str]:
    """The change with its interval or, if `short`, the interval alone. And the verdict."""
    if record is None:
        return "", ""
    if unchanged(record):
        return "", "unchanged"
    values = [record[key] for key in ("difference", "low", "high")]
    middle, low, high = (f"{value:+z.{digits(*values)}f}" for value in values)
    return f"{low} to {high}" if short else f"{middle} [{low}, {high}]", record["verdict"]


def ideal(metric: Metric) -> str:
    """For a table's column."""
    return str(metric.ideal or "") if metric.target is None else f"{metric.target:g}"


def amounts(metric: Metric, *values: float) -> str:
    """For a sentence, such as "0.63 to 0.30" or "62% to 55%": as few digits as tell the values apart."""
    unit = metric.unit
    if unit == "share":
        values, unit = tuple(100 * value for value in values), "%"
    for places in range(1 if max(map(abs, values)) >= 10 else 2, 6):
        numbers = [f"{value:z.{places}f}" for value in values]
        if len(set(numbers)) == len(set(values)):
            break
    if unit == "%":
        return " to ".join(f"{number}%" for number in numbers)
    return f"{' to '.join(numbers)} {unit}".strip()
