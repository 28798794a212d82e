"""Renders the HTML of reports and notebooks from `templates/`, in which every value is escaped."""

import functools
from typing import Any

import jinja2

from qfleet.actors.scores import shown, shown_with_interval
from qfleet.errors import printable


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qfleet.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(shown=shown, with_interval=shown_with_interval, percent=_percent)
    return environment


def _percent(share: float) -> str:
    return f"{share:.1%}"
