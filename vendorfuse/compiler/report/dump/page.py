"""The dump's HTML page, from the templates beside this file. They escape every value."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from vendorfuse.compiler.report import text as report_text
from vendorfuse.compiler.report.dump import drawing
from vendorfuse.compiler.report.dump.change import Change
from vendorfuse.compiler.report.model import Report


def graph(name: str, change: Change, report: Report, kernels: report_text.Table) -> str:
    regions = dict.fromkeys(region for _, region in change.before.graph.nodes(data="region") if region)
    parts = {"summary": report_text.summary(report.to_dict()), "regions": regions, "sections": drawing.sections(change)}
    return _render("graph.html", name=name, kernels=kernels, **parts)


def whole(title: str, report: Report, graphs: Sequence[str]) -> str:
    parts = {
        "summary": report_text.summary(report.to_dict()),
        "tables": report_text.tables_of(report.to_dict(), detailed=True),
        "leftovers": report_text.leftovers(report.to_dict()),
    }
    return _render("page.html", title=title, fallbacks=report.fallbacks, graphs=graphs, **parts)


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> Any:
    import jinja2  # late, as it is slow to import

    loader = jinja2.PackageLoader(__package__, "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(basename=os.path.basename, short_input=_short_input, short_module=_short_module)
    return environment


def _short_module(path: str) -> str:
    """Its last name, with any numbers after it."""
    return re.sub(r"^.*\.(?!\d)", "", path)


def _short_input(name: str) -> str:
    """Dynamo's "l_self_modules_norm_parameters_weight_" as "weight"."""
    return re.sub(r"^.*_(?:parameters|buffers)_|^[lg]_(?:kwargs_)?", "", name, flags=re.IGNORECASE).strip("_")
