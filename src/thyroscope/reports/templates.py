"""Render the Jinja templates in this package."""

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_page(template_name: str, **context: object) -> str:
    return _ENVIRONMENT.get_template(template_name).render(**context)
