"""Self-contained HTML pages. A template extends `page.html` and uses the macros in `parts.html`."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from ktbench import __version__
from ktbench.files import write_atomically


def _embedded(png: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"


def write_page(path: Path, template: str, **context: Any) -> Path:
    """Render `template`, escaping every value."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ktbench.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["embedded"] = _embedded
    page = environment.get_template(template).render(version=__version__, **context)
    write_atomically(path, page.encode())
    return path
