"""The dashboard: one HTML file with its data, style and scripts inside."""

from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from memtwin.history.records import RunRecord
from memtwin.history.store import History
from memtwin.report.dashboard.data import page_data
from memtwin.version import __version__

_STYLES = ("style.css", "dashboard.css")
_SCRIPTS = ("common", "chart", "overview", "map", "scatter", "cases", "case", "tree", "factors", "changes", "main")


def dashboard_page(history: History, accepted: Sequence[RunRecord]) -> str:
    folder = files(__name__)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        data=page_data(history, accepted),
        version=__version__,
        style="\n".join((folder / name).read_text("utf-8") for name in _STYLES),
        library=get_plotlyjs(),
        script="\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )
