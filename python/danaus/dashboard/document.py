"""The page as one HTML text, which loads nothing."""

import base64
import hashlib
import json
from importlib.resources import files

_PAGE = files(__package__) / "page"
_SCRIPTS = ("dom.js", "charts.js", "lanes.js", "panels.js", "main.js")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def document(runs: object = None) -> str:
    """With no runs, the page asks the server that it came from."""
    script = '"use strict";\n' + "".join((_PAGE / name).read_text("utf-8") for name in _SCRIPTS)
    style = (_PAGE / "page.css").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    ) + ("; connect-src 'self'" if runs is None else "")
    # With no "<" in it, nothing in the data can end its element.
    data = json.dumps(runs, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Danaus</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<body>
<noscript>This page needs JavaScript.</noscript>
<script id="runs" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""
