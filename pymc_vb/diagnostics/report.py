"""The result of `diagnose`, with text and HTML rendering."""

import html
import textwrap
from dataclasses import dataclass
from typing import Literal, NamedTuple

import xarray as xr

WIDTH = 88  # characters per line of text output
#: Colours of medium lightness, which are legible on both light and dark themes.
LEVEL_COLORS = {"problem": "#d9442e", "caution": "#b97d00", "ok": "#2e9150", "note": "inherit"}

type Level = Literal["problem", "caution", "ok", "note"]


class Finding(NamedTuple):
    """One line of a report. Only the level "problem" makes `Report.trusted` false.

    A remedy is a line of code, to run inside ``with model:``, where ``idata`` is the run.
    """

    level: Level
    topic: str
    message: str
    remedy: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of :func:`diagnose`. It renders as text in a terminal and as HTML in a notebook.

    Attributes
    ----------
    run : str
        The counts of chains, draws and parameters, as text.
    findings : tuple of Finding
        Each has a ``level``, ``topic``, ``message`` and ``remedy``. A remedy is empty, or a line
        of code to run inside ``with model:``, in which ``idata`` is the run. The problems or, if
        there are none, the cautions share one remedy, which is also ``Report.remedy``.
    icc, spectral_gap, variance_bounding : Dataset
        The results of the functions with these names.
    """

    run: str
    findings: tuple[Finding, ...]
    icc: xr.Dataset
    spectral_gap: xr.Dataset
    variance_bounding: xr.Dataset

    @property
    def trusted(self) -> bool:
        """Whether no entry of `findings` has the level "problem"."""
        return all(finding.level != "problem" for finding in self.findings)

    @property
    def remedy(self) -> str:
        """The one line of code that addresses the failed findings, or an empty string."""
        return next((f.remedy for f in self.findings if f.remedy and f.level != "note"), "")

    @property
    def headline(self) -> str:
        """The one-line summary of `trusted`, `run` and the caution count."""
        if not self.trusted:
            return f"Do not trust these draws ({self.run})."
        cautions = sum(finding.level == "caution" for finding in self.findings)
        suffix = f", but see {format_count(cautions, 'caution')}" if cautions else ""
        return f"No reason to distrust these draws ({self.run}){suffix}."

    def _list_rows(self) -> list[tuple[str, str, str, str]]:
        """Return the findings as table rows, with a remedy only where the level is "note"."""
        return [(*f[:3], f.remedy if f.level == "note" else "") for f in self.findings]

    def __repr__(self) -> str:
        lines, indent = [self.headline, ""], " " * 9
        for level, topic, message, remedy in self._list_rows():
            lines += textwrap.wrap(
                f"{topic}: {message}", WIDTH, initial_indent=f"{level:<9}", subsequent_indent=indent
            )
            lines += [f"{indent}-> {remedy}"] * bool(remedy)  # unwrapped to stay valid code
        return "\n".join(lines + ["", f"{'remedy':<9}-> {self.remedy}"] * bool(self.remedy))

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;vertical-align:top">'
        rows = "".join(
            f'<tr>{cell}<strong style="color:{LEVEL_COLORS[level]}">{level}</strong></td>'
            f"{cell}{topic}</td>{cell}{escape_html(message)}"
            + (f"<br><code>{escape_html(remedy)}</code>" if remedy else "")
            + "</td></tr>"
            for level, topic, message, remedy in self._list_rows()
        )
        if self.remedy:
            code = f"<code>{escape_html(self.remedy)}</code>"
            rows += f"<tr>{cell}<strong>remedy</strong></td>{cell}</td>{cell}{code}</td></tr>"
        return render_html_table(self.headline, rows)


def render_html_table(headline: str, rows: str, note: str = "") -> str:
    """Return an HTML table of `rows`, with `headline` above it and `note` below."""
    below = f"<p>{escape_html(note)}</p>" if note else ""
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><strong>{escape_html(headline)}</strong></p><table>{rows}</table>{below}</div>"
    )


def format_count(number: int, noun: str) -> str:
    """Return `number` with `noun` in singular or plural, as in "1 chain" and "4 chains"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def escape_html(text: str) -> str:
    """Return `text` escaped for HTML and MathJax."""
    # MathJax parses the text between two dollar signs of one element as TeX.
    return html.escape(text).replace("$", "<span>$</span>")
