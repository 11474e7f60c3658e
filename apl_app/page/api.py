"""The labelling page's routes: its static files, its images and its JSON API.

A request that changes something may safely be sent twice, and the change is on disk before the reply.
"""

import dataclasses
import re
from importlib import resources
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field

from apl_agents.labeller import Labeller
from apl_app.page.listings import Listings
from apl_app.page.pictures import FULL_SIDE, THUMBNAIL_SIDE, image_response
from apl_app.page.server import Guard, error_response
from apl_gym.errors import AplError, InputError
from apl_gym.labelling.accuracy import Accuracy
from apl_gym.labelling.store import Question, StoreError
from apl_gym.utils.text import folded, shown

Json = dict[str, Any]
Id = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_MAX_AT_ONCE = 2000
_SEPARATOR = re.compile("[,;，；、]")  # as in search.js


class AnswerRequest(BaseModel):
    """An answer from the page.

    Attributes:
        id: Chosen by the page, so that a repeated request is recognised.
        image: The image's id.
        label: A class, or one of the answers that name none.
        replacing: The answer that the page showed for the image, if any. No other is overwritten.
        source: "review" after a second look.
    """

    id: Id
    image: Id
    label: str
    replacing: str | None = None
    source: Literal["answer", "review"] = "answer"


class BulkRequest(BaseModel):
    """One answer for many images.

    Attributes:
        id: Chosen by the page, so that a repeated request is recognised.
        label: A class, or "(none of these)".
        images: The images' ids, by the answer that the page showed for them ("" for none). No other is overwritten.
    """

    id: Id
    label: str
    images: dict[str, list[Id]]


class UndoRequest(BaseModel):
    """The id of the answer, or of the answers given at once, to take back."""

    id: Id


class ClassRequest(BaseModel):
    """The name of a class to add or remove, and whether the person has said that a name with commas is one name."""

    name: str
    as_one: bool = False


def make_app(labeller: Labeller, *, secret: str, title: str, export_command: str) -> FastAPI:
    """Make the web app for a labeller.

    Args:
        labeller: The project that the page works on.
        secret: The secret in the page's address. Only the static files are served without it.
        title: The page's heading.
        export_command: The command that the page suggests for exporting.

    Returns:
        The app, for `apl_app.page.server.serve`.
    """
    static = {file.name: file for file in (resources.files(__package__) / "static").iterdir()}
    guard = Guard(secret, {f"/{name}" for name in ("", *static)})
    app = FastAPI(openapi_url=None)
    app.middleware("http")(guard)
    # With the challenge in the state, a tab notices a restart, and asks again for images that failed meanwhile.
    facts = {"title": title, "export_command": export_command, "challenge": guard.challenge}
    project = facts["project"] = labeller.database.fact("id")

    async def check_project(x_project: Annotated[str | None, Header()] = None) -> None:
        if x_project not in (None, project):
            raise HTTPException(410, "This tab belongs to other images. Start `apl label` on those again, or reload.")

    for router in (_answering_routes(labeller, facts), _reading_routes(labeller)):
        app.include_router(router, prefix="/api", dependencies=[Depends(check_project)])

    @app.exception_handler(AplError)
    def on_apl_error(request: Request, error: AplError) -> Response:
        return error_response(503 if isinstance(error, StoreError) else 400, shown(str(error)))

    @app.exception_handler(HTTPException)
    def on_http_error(request: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    def on_invalid_request(request: Request, error: RequestValidationError) -> Response:
        return error_response(422, shown("; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())))

    @app.get("/images/{image}")
    def image(image: str, small: bool = False) -> Response:
        side = THUMBNAIL_SIDE if small else FULL_SIDE
        found = image_response(labeller.collection, image, side, by_content=labeller.embeddings.is_from_folder)
        return found or error_response(404, "There is no such image.")

    @app.get("/")
    @app.get("/{name}")
    def page(name: str = "index.html") -> Response:
        if name not in static:
            return error_response(404, "There is no such page.")
        return Response(static[name].read_bytes(), media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))

    return app


def _answering_routes(labeller: Labeller, facts: Json) -> APIRouter:
    """Make the routes that change something. They reply with the new state, which includes `facts`."""
    api = APIRouter()

    @api.get("/state")
    def state() -> Json:
        with labeller.database.transaction(write=False):
            progress, batch, last = labeller.progress(), labeller.batch(), labeller.answers.last()
            keys, stream = labeller.number_keys, labeller.embeddings.stream
        return facts | {
            "progress": dataclasses.asdict(progress) | {"counts": list(progress.counts.items())},
            "embedded": labeller.embeddings.ready,
            "embedding_failure": stream and stream.failure and shown(stream.failure),
            "waits_for_images": labeller.waits_for_images,
            "unreadable": len(stream.unreadable) if stream else 0,
            "keys": keys,
            "most_at_once": _MAX_AT_ONCE,
            "batch": list(map(_question_json, batch)),
            "last": last
            and vars(last) | {"id": last.id.partition("/")[0], "name": shown(labeller.collection.names[last.image][0])},
        }

    @api.post("/batch")
    def next_batch() -> Json:
        labeller.ask()
        return state()

    @api.post("/answer")
    def answer(request: AnswerRequest) -> Json:
        if request.image not in labeller.collection.names:
            raise HTTPException(404, "That image is not in the folder any more.")
        with labeller.database.transaction():
            if not labeller.answers.has(request.id):
                current = labeller.answers.label_of(request.image)
                if current and folded(current) not in (folded(request.replacing or ""), folded(request.label)):
                    raise HTTPException(409, f"Another tab has answered “{current}” for that image. That is kept.")
                labeller.record(request.image, request.label, request.source, request.id)
        return state()

    @api.post("/answers")
    def answer_many(request: BulkRequest) -> Json:
        was_shown = {image: folded(label) for label, images in request.images.items() for image in images}
        if len(was_shown) > _MAX_AT_ONCE:
            raise InputError(f"At most {_MAX_AT_ONCE:,} images can be answered at once.")
        if not was_shown.keys() <= labeller.collection.names.keys():
            raise HTTPException(404, "Some of those images are not in the folder any more, so none was answered.")
        with labeller.database.transaction():
            if not labeller.answers.has(request.id):
                current = {image: folded(labeller.answers.label_of(image) or "") for image in was_shown}
                free = (image for image, label in current.items() if label in ("", was_shown[image]))
                changed = [image for image in free if current[image] != folded(request.label)]
                labeller.record_many(changed, request.label, request.id)
            labels = {image: labeller.answers.label_of(image) for image in was_shown}
        kept = sum(folded(label or "") != folded(request.label) for label in labels.values())
        return {"labels": labels, "kept": kept} | state()

    @api.post("/undo")
    def undo(request: UndoRequest) -> Json:
        return {"undone": labeller.answers.undo(request.id)} | state()

    @api.post("/unskip")
    def unskip() -> Json:
        labeller.unskip()
        return state()

    @api.post("/add-class")
    def add_class(request: ClassRequest) -> Json:
        if _SEPARATOR.search(request.name) and not request.as_one:
            raise InputError(f"{request.name!r} looks like several classes. Add each, or say that it is one name.")
        return {"added": labeller.add_class(request.name)} | state()

    @api.post("/remove-class")
    def remove_class(request: ClassRequest) -> Json:
        labeller.remove_class(request.name)
        return state()

    return api


def _reading_routes(labeller: Labeller) -> APIRouter:
    """Make the routes that may have to fit the learner. The page calls them beside its answers, which do not wait."""
    api, listings = APIRouter(), Listings(labeller)

    @api.get("/review")
    def review() -> Json:
        return {"items": list(map(_question_json, labeller.review()))}

    @api.get("/accuracy")
    def accuracy() -> Json:
        *history, now = labeller.accuracy_history()
        return {
            "now": _estimate_json(now) if now.images and now.answers else None,
            "ready_are_answered": not now.images,
            "by_class": [(name, _estimate_json(each)) for name, each in now.by_class.items() if each.images],
            "history": [_estimate_json(each) for each in history if each.images and each.answers],
        }

    @api.get("/predicted")
    def predicted(label: str | None = None) -> Json:
        return listings.predicted(label)

    @api.get("/labelled")
    def labelled(label: str) -> Json:
        return listings.labelled(label)

    @api.get("/page")
    def page(listing: str, number: Annotated[int, Query(ge=0)]) -> Json:
        if (items := listings.page(listing, number)) is None:
            raise HTTPException(404, "The server no longer has this list, so it has been sorted again.")
        return {"items": items}

    return api


def _question_json(question: Question) -> Json:
    return {"id": question.id, "name": shown(question.name), "guesses": question.guesses, "label": question.label}


def _estimate_json(accuracy: Accuracy) -> Json:
    return {name: value for name, value in vars(accuracy).items() if name != "by_class"}
