"""The page at /, and the route that it polls. Its style and scripts are served inside it."""

import base64
import hashlib
from collections.abc import Callable
from importlib.resources import files

import fastapi
from starlette.responses import HTMLResponse, JSONResponse, Response

from offload.serving.json_writing import Json

_SCRIPTS = ("elements.js", "client.js", "markdown.js", "chat.js", "tiers.js", "main.js")
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def add_page(
    app: fastapi.FastAPI, report: Callable[[], Json], takes_images: bool, chats: bool
) -> None:
    """Adds the routes. The page is the same for every server, so it needs no key."""
    html, policy = _assemble()
    offers = {"takes_images": takes_images, "chats": chats}

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(html, headers=_HEADERS | {"Content-Security-Policy": policy})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(report() | offers, headers=_HEADERS)


def _assemble() -> tuple[str, str]:
    """Returns the page, and a content security policy that allows only what is in it."""
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("index.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f'<script type="module">{script}</script>')
    directives = (
        "default-src 'none'",
        f"script-src {_hash_source(script)}",
        f"style-src {_hash_source(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # With these two, the browser refuses to parse any string as HTML.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    return html, "; ".join(directives)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
