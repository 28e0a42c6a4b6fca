"""What the calls return: a value that says what it is of, carries its warnings, and shows itself."""

import base64
import dataclasses
import datetime
import importlib
from typing import TYPE_CHECKING, Any

from workbench.core import registry, wording
from workbench.core.host.hardware import Device
from workbench.core.record import Row

if TYPE_CHECKING:
    from workbench.core.display import Table


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


@dataclasses.dataclass(frozen=True)
class About:
    """What a result is of."""

    model: str
    device: Device
    dtype: str | None
    when: datetime.datetime = dataclasses.field(default_factory=_now)

    @property
    def where(self) -> str:
        return wording.where({"device": vars(self.device)}) if self.device.name else ""

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.model, self.dtype, self.where, f"{self.when:%Y-%m-%d %H:%M:%S} UTC")))


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result:
    about: About
    warnings: list[str] = dataclasses.field(default_factory=list)
    axes: tuple[str, ...] = ()  # the fields that name its rows, if it is a sweep

    def sentence(self) -> str:
        """Say what was found, with the answer first."""
        raise NotImplementedError

    def table(self) -> "Table | None":
        """Return the figures behind the sentence."""
        return None

    def shown_table(self) -> "Table | None":
        return self.table()

    def plot(self) -> Any:
        """Return a matplotlib figure, or None where there is nothing to draw."""
        return importlib.import_module(registry.DRAWERS[-1]).draw(self)

    def rows(self) -> list[Row]:
        """Return the rows that `run.add` records. The first is the result's own."""
        raise NotImplementedError

    def columns(self) -> Row:
        """Return what it adds to a sweep's row."""
        return self.rows()[0]

    def summary(self) -> Row:
        """Return the fields that `run.add` puts in the run's summary."""
        return {}

    def identity(self) -> Row:
        """Return what `run.add` puts in `run.work`: what another run must share to be of the same work."""
        return {}

    def files(self) -> dict[str, str]:
        """Return the files that `run.add` puts in the run's folder, by name."""
        return {}

    def __repr__(self) -> str:
        return "\n".join([self.sentence(), *(f"Warning: {text}." for text in self.warnings), f"({self.about})"])

    def _text_html(self) -> str:
        from workbench.core import display

        parts: list[Any] = [display.Note(self.sentence()), self.shown_table()]
        parts += [display.Caution(f"Warning: {text}.") for text in self.warnings]
        parts.append(display.Caption(self.about))
        return "".join(part._repr_html_() for part in parts if part is not None)

    def _repr_html_(self) -> str:
        plot = self.plot()
        if plot is None:
            return self._text_html()
        return f'{self._text_html()}<img src="data:image/png;base64,{base64.b64encode(plot.png()).decode()}">'

    def _ipython_display_(self) -> None:
        """Show the plot as an output of its own, which a notebook can save and a report can lay out."""
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._text_html()}, raw=True)
        if (plot := self.plot()) is not None:
            display(plot)
