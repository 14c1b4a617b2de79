"""The page's server. It answers only this machine, and only under a secret path."""

import hmac
import io
import secrets
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import flask
import numpy as np
from flask import abort, request
from werkzeug.exceptions import HTTPException

from sbmtl_jax.data.images.loading import preview
from sbmtl_jax.data.labels.folders import portable, relative_name
from sbmtl_jax.errors import InputError
from sbmtl_jax.labelling import finishing
from sbmtl_jax.labelling.session import Session
from sbmtl_jax.labelling.standing import Standing

# With any port, since a tunnel may end at another.
_HOSTS = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_SIDES = {"small": 256, "large": 1024, "whole": 4096}
_MOST_CARDS, _MOST_SUGGESTED, _MOST_UNREADABLE = 2000, 24, 200

page = flask.Blueprint("page", __name__, static_folder="static")


def make_app(session: Session) -> flask.Flask:
    """The page is at /TOKEN/. A cookie would also go to every other port of this machine.

    /TICKET leads there once, and so may stand on a browser's command line, which others can read.
    """
    app = flask.Flask(__name__, static_folder=None)
    token, ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
    app.config.update(SESSION=session, TOKEN=token, TICKET=ticket, MAX_CONTENT_LENGTH=2**24)
    app.register_blueprint(page, url_prefix=f"/{token}")
    app.before_request(_guard)
    app.after_request(_with_headers)
    app.register_error_handler(InputError, lambda error: ({"error": str(error)}, 400))
    app.register_error_handler(OSError, lambda error: ({"error": str(error)}, 500))
    app.register_error_handler(HTTPException, lambda e: ({"error": e.description}, e.code))
    return app


def _guard() -> Any:
    config, first = flask.current_app.config, request.path.split("/")[1].encode()
    origin, own = request.headers.get("Origin"), f"http://{request.host}"
    if urlsplit(own).hostname not in _HOSTS:
        abort(403, "Open it as localhost or 127.0.0.1.")
    if origin != own and (origin or request.method not in ("GET", "HEAD")):
        abort(403, "Only the page itself may ask.")
    if config["TICKET"] and hmac.compare_digest(first, config["TICKET"].encode()):
        config["TICKET"] = None
        return flask.redirect(f"/{config['TOKEN']}/")
    if not hmac.compare_digest(first, config["TOKEN"].encode()):
        abort(403, "Open the whole address that sbmtl label printed.")
    return None


def _with_headers(response: flask.Response) -> flask.Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _session() -> Session:
    return flask.current_app.config["SESSION"]


@page.get("/")
def index() -> flask.Response:
    return page.send_static_file("index.html")


@page.get("/state")
def state() -> dict:
    session = _session()
    files, standing = list(session.files.values()), session.standing()
    unreadable = [file for file in files if file.problem]
    found = {
        "folder": portable(session.folder.name),
        "out": portable(str(session.ledger.path)),
        "files": len(files),
        "read": len(unreadable) + sum(file.row is not None for file in files),
        "unreadable": len(unreadable),
        "reasons": [
            [relative_name(file.path, session.folder), file.problem]
            for file in unreadable[:_MOST_UNREADABLE]
        ],
        "problems": list(session.problems.values()),
        "history": session.history,
        "classes": [{"name": name, "labelled": 0, "guessed": 0} for name in session.classes()],
    }
    return found | (_progress(session, standing) if standing else {})


def _progress(session: Session, standing: Standing) -> dict:
    (labelled, guessed), audit = standing.counts(), standing.audit()
    found = {
        "classes": [
            {"name": name, "labelled": labelled[name], "guessed": guessed[name]}
            for name in session.classes()
        ],
        "mapped": len(standing.folder),
        "labelled": labelled.total(),
        "skipped": len(standing.marks) - labelled.total(),
        "left": len(standing.left),
        "expected": standing.expected_errors(),
        "learning": session.is_behind(standing),
    }
    if audit:
        least = audit.threshold(_precision(request.args.get("precision", 0.95, float)))
        found["audit"] = {
            "count": len(audit.right),
            "wrong": int((~audit.right).sum()),
            "errors": audit.errors(),
            "threshold": least if np.isfinite(least) else None,
            "accepted": int((audit.others >= least).sum()),
        }
    return found


@page.get("/images/<view>")
def images(view: str) -> dict:
    if not (standing := _session().standing()):
        return {"total": 0, "cards": []}
    count = min(max(request.args.get("count", 1, int), 1), _MOST_CARDS)
    given, label = request.args.getlist("row", int), request.args.get("label", "")
    if not all(0 <= row < len(standing.folder) for row in given):
        abort(404, "There is no such image.")
    views: dict[str, Callable] = {
        "next": lambda: standing.suggestions(min(count, _MOST_SUGGESTED), given),
        "audit": standing.to_audit,
        "these": lambda: given,
        "guessed": lambda: standing.guessed_as(label),
        "labelled": lambda: standing.labelled_as(label),
        "odd": standing.odd_ones,
    }
    if given:
        views["nearest"] = lambda: standing.nearest_labelled(given[0])
        views["like"] = lambda: standing.more_like(given[0])
    if view not in views:
        abort(404, "There is no such view.")
    rows = views[view]()
    shown = (int(row) for row in rows[:count] if standing.present[row])
    return {"total": len(rows), "cards": [_card(standing, row) for row in shown]}


def _card(standing: Standing, row: int) -> dict:
    session, guesses, mark = _session(), standing.guesses, standing.marks.get(row)
    card: dict = {"row": row, "name": relative_name(session.path(row), session.folder)}
    if mark:
        card["label"] = mark.label
    if guesses and row < len(guesses.best):
        far = guesses.threshold is not None and guesses.unfamiliarity[row] > guesses.threshold
        card |= {"guess": guesses.label(row), "confidence": float(guesses.confidence[row])}
        card |= {"unfamiliar": bool(far), "looksLike": guesses.doubted.get(row)}
    return card


@page.get("/picture/<any(small, large, whole):size>/<int:row>")
def picture(size: str, row: int) -> flask.Response:
    """Drawn anew from its pixels, so that no file is ever served as it is."""
    session, encoded = _session(), io.BytesIO()
    image = preview(session.path(row), _SIDES[size], session.catalogue.levels)
    image.save(encoded, "JPEG", quality=92, subsampling=0)
    caching = {"Cache-Control": "private, max-age=3600"}
    return flask.Response(encoded.getvalue(), mimetype="image/jpeg", headers=caching)


@page.post("/mark")
def mark() -> dict:
    labels = _field("labels", dict)
    if not all(row.isdecimal() and isinstance(x, str | None) for row, x in labels.items()):
        abort(400, "Give a label for each row.")
    rows = {int(row): label for row, label in labels.items()}
    _session().mark(rows, _field("audit", bool), _field("tab", str))
    return {}


@page.post("/rename")
def rename() -> dict:
    return {"name": _session().rename(_field("old", str), _field("new", str), _field("tab", str))}


@page.post("/undo")
def undo() -> dict:
    return {"rows": _session().undo(_field("tab", str))}


@page.post("/finish/<any(table, copies, links, classifier):kind>")
def finish(kind: str) -> dict:
    session, asked = _session(), _field("precision", float | None)
    precision = None if asked is None else _precision(asked)
    if kind == "classifier":
        path = finishing.write_classifier(session)
    elif kind == "table":
        path = finishing.write_table(session, precision)
    else:
        path = finishing.write_folders(session, precision, links=kind == "links")
    return {"path": portable(str(path))}


def _field(name: str, kind: Any) -> Any:
    body = request.get_json()
    if not isinstance(body, dict) or not isinstance(body.get(name), kind):
        abort(400, f"The request has no usable {name}.")
    return body.get(name)


def _precision(value: float) -> float:
    if not 0 < value < 1:
        raise InputError("The precision must be above 0% and below 100%.")
    return value
