"""Fills the templates. Every value is escaped, and a page may use no style or script but its own."""

from base64 import b64encode
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from elements.runtime.workspace import RuleCounters
from p2node._pages.redaction import redacted

_MOST_RULES = 10


def _number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or not 0.05 <= value < 9.95 else f"{value:.1f}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(number=_number, counted=_counted, redacted=redacted)


@cache
def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text("utf-8"))


def policy(page: str) -> str:
    """Its Content-Security-Policy."""
    style, script = (b64encode(sha256(_asset(name).encode()).digest()).decode() for name in ("page.css", f"{page}.js"))
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )


def render(page: str, /, **values: object) -> str:
    return _TEMPLATES.get_template(f"{page}.html").render(values, style=_asset("page.css"), script=_asset(f"{page}.js"))


def busiest(counters: Iterable[RuleCounters]) -> list[RuleCounters]:
    """By time, or by runs where they are not timed."""
    return sorted((each for each in counters if each.runs), key=lambda each: (-each.seconds, -each.runs))[:_MOST_RULES]
