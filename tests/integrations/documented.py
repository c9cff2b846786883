"""The code under a heading of the docs."""

import re

from tests.sandbox import ROOT


def lines_under(heading, page="integrations", **replacements):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    code = re.search(rf"^#+ {heading}\n.*?```python\n(.*?)```", text, re.S | re.M)[1]
    for placeholder, value in replacements.items():
        assert f'"{placeholder}"' in code
        code = code.replace(f'"{placeholder}"', repr(str(value)))
    return code
