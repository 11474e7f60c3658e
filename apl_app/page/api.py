"""The labelling page's routes: its static files, its images and its JSON API.

A request that changes something may safely be sent twice, and the change is on disk before the reply.
"""

import contextlib
import dataclasses
import io
from importlib import resources
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field

from apl_agents.labeller import Labeller
from apl_app.page.server import Guard, error_response
from apl_gym.bank.scan import digest_of, read_image_file
from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.data.images import decode
from apl_gym.errors import AplError, InputError
from apl_gym.labelling.store import Question, StoreError
from apl_gym.utils.text import shown

Json = dict[str, Any]
Id = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_MAX_LISTED = 100
_MAX_IMAGE_SIDE = 1280
_MAX_PNG_SIDE = 320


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


class UndoRequest(BaseModel):
    """The id of the answer to take back."""

    id: Id


class ClassRequest(BaseModel):
    """The name of a class to add or remove."""

    name: str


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
    app.include_router(_api_router(labeller, facts), prefix="/api")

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
    def image(image: str) -> Response:
        found = _image_response(labeller.collection, image, by_content=labeller.embeddings.is_from_folder)
        return found or error_response(404, "There is no such image.")

    @app.get("/")
    @app.get("/{name}")
    def page(name: str = "index.html") -> Response:
        if name not in static:
            return error_response(404, "There is no such page.")
        return Response(static[name].read_bytes(), media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))

    return app


def _api_router(labeller: Labeller, facts: Json) -> APIRouter:
    """Make the JSON routes. Those that change something reply with the new state, which includes `facts`."""
    project = labeller.database.fact("id")

    async def check_project(x_project: Annotated[str | None, Header()] = None) -> None:
        if x_project not in (None, project):
            raise HTTPException(410, "This tab belongs to other images. Start `apl label` on those again, or reload.")

    api = APIRouter(dependencies=[Depends(check_project)])

    @api.get("/state")
    def state() -> Json:
        with labeller.database.transaction(write=False):
            progress, batch, last = labeller.progress(), labeller.batch(), labeller.answers.last()
        return facts | {
            "project": project,
            "progress": dataclasses.asdict(progress) | {"counts": list(progress.counts.items())},
            "batch": list(map(_question_json, batch)),
            "last": last and vars(last) | {"name": shown(labeller.collection.names[last.image][0])},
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
                if current not in (None, request.replacing, request.label):
                    raise HTTPException(409, f"Another tab has answered “{current}” for that image. That is kept.")
                labeller.record(request.image, request.label, request.source, request.id)
        return state()

    @api.post("/undo")
    def undo(request: UndoRequest) -> Json:
        labeller.answers.undo(request.id)
        return state()

    @api.post("/unskip")
    def unskip() -> Json:
        labeller.unskip()
        return state()

    @api.post("/add-class")
    def add_class(request: ClassRequest) -> Json:
        return {"added": labeller.add_class(request.name)} | state()

    @api.post("/remove-class")
    def remove_class(request: ClassRequest) -> Json:
        labeller.remove_class(request.name)
        return state()

    @api.get("/review")
    def review(label: str | None = None) -> Json:
        listed = labeller.review()[:_MAX_LISTED] if label is None else labeller.answered(label, _MAX_LISTED)
        return {"items": list(map(_question_json, listed))}

    return api


def _question_json(question: Question) -> Json:
    return {"id": question.id, "name": shown(question.name), "guesses": question.guesses, "label": question.label}


def _image_response(collection: ImageCollection, image: str, *, by_content: bool) -> Response | None:
    """Serve an image from the first of its files that can be read, or return None if there is none.

    With `by_content`, the id is a digest of the content, so a file that has changed no longer counts.
    """
    for file in collection.files(image):
        with contextlib.suppress(InputError):
            content = read_image_file(file)
            if not by_content or digest_of(content).hex() == image:
                return _reencode(content, collection)
    return None


def _reencode(content: bytes, collection: ImageCollection) -> Response:
    """Encode an image as the model saw it, in a format that every browser shows. A file's own bytes are never sent."""
    image, buffer = decode(content, scale=collection.scale, rough=True, least_side=_MAX_IMAGE_SIDE), io.BytesIO()
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    image.info.clear()
    kind = "png" if max(image.size) <= _MAX_PNG_SIDE else "jpeg"
    image.save(buffer, kind, quality=90)
    return Response(buffer.getvalue(), media_type=f"image/{kind}", headers={"Cache-Control": "private, max-age=600"})
