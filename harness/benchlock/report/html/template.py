"""Fills in a page's template. Text is escaped, and the page may load nothing from elsewhere."""

import base64
import hashlib
from functools import cache
from importlib import resources

import jinja2
from markupsafe import Markup

from benchlock import __version__
from benchlock.report.layout import shareable


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("benchlock.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: shareable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )


@cache
def _inline(name: str) -> tuple[Markup, str]:
    """Return a file to embed in a page, with its hash for the Content Security Policy."""
    content = (resources.files(__package__) / "templates" / name).read_bytes()
    return Markup(content.decode()), base64.b64encode(hashlib.sha256(content).digest()).decode()


def fill(name: str, **values: object) -> str:
    style, style_hash = _inline("style.css")
    script, script_hash = _inline(f"{name}.js")
    policy = Markup(
        f"default-src 'none'; img-src data:; style-src 'sha256-{style_hash}'; "
        f"script-src 'sha256-{script_hash}'"
    )
    common = {"style": style, "script": script, "policy": policy, "version": __version__}
    return _environment().get_template(f"{name}.html").render(common | values)
