"""Writes reference.md from the public API's signatures and docstrings. Run it with `make reference`."""

import inspect
import re
import textwrap
from pathlib import Path

import sslkit

REFERENCE_PATH = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Python reference

Generated from the docstrings by `make reference`. Each function except `load_encoder` is also a [command](commands.md).
Messages go to the `logging` logger named `sslkit`.
"""


def format_signature(name: str) -> str:
    """Without annotations, which name internal aliases."""
    signature = inspect.signature(getattr(sslkit, name))
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    text = f"sslkit.{name}{inspect.Signature(parameters)}"
    return textwrap.fill(text, 110, subsequent_indent="    ")


def format_docstring(docstring: str) -> str:
    """Convert a Google-style docstring to Markdown."""
    text = re.sub(r"\n {8}", " ", docstring)
    text = re.sub(r"(?m)^ {4}([\w*]+): ", r"- `\1`: ", text)
    text = re.sub(r"(?m)^(Args|Returns|Raises):$", r"**\1**\n", text)
    return re.sub(r"(?m)^ {4}", "", text)


def render_reference() -> str:
    sections = [INTRODUCTION]
    for name in sorted(sslkit.__all__, key=lambda name: name[0].isupper()):
        member = getattr(sslkit, name)
        usage = "" if inspect.isclass(member) else f"```python\n{format_signature(name)}\n```\n\n"
        sections.append(f"## {name}\n\n{usage}{format_docstring(inspect.getdoc(member) or '')}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference())
