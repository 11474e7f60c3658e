"""An image as the model saw it, in a format that every browser shows. A file's own bytes are never sent.

What the page may ask of the server. Every change can be sent twice, and is on the disk before it is confirmed.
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
from apl_app.page.server import guard, refusal
from apl_gym.bank.scan import digest_of, read_image_file
from apl_gym.bank.unlabelled import Collection
from apl_gym.data.images import decode
from apl_gym.errors import AplError, InputError
from apl_gym.labelling.store import Question, StoreError
from apl_gym.utils.text import shown

_LONGEST_SIDE = 1280
_LOSSLESS_UP_TO = 320


def picture(collection: Collection, image: str, *, by_content: bool) -> Response | None:
    """None if no copy is left. With `by_content`, a file that has changed is another image, and is not shown."""
    for file in collection.files(image):
        with contextlib.suppress(InputError):
            content = read_image_file(file)
            if not by_content or digest_of(content).hex() == image:
                return _encoded(content)
    return None


def _encoded(content: bytes) -> Response:
    shown, buffer = decode(content, rough=True, least_side=_LONGEST_SIDE), io.BytesIO()
    shown.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    shown.info.clear()
    kind = "png" if max(shown.size) <= _LOSSLESS_UP_TO else "jpeg"
    shown.save(buffer, kind, quality=90)
    return Response(buffer.getvalue(), media_type=f"image/{kind}", headers={"Cache-Control": "private, max-age=600"})


Json = dict[str, Any]
Id = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_MOST_LISTED = 100


class Told(BaseModel):
    id: Id  # chosen by the page, so that a repeat is known
    image: Id
    label: str
    replacing: str | None = None  # the answer that the page showed for it
    source: Literal["answer", "review"] = "answer"


class Undone(BaseModel):
    id: Id


class Named(BaseModel):
    name: str


def make_app(labeller: Labeller, *, title: str, export_command: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(guard)
    app.include_router(_api(labeller, {"title": title, "export_command": export_command}), prefix="/api")
    static = {file.name: file for file in (resources.files(__package__) / "static").iterdir()}

    @app.exception_handler(AplError)
    def explain(request: Request, error: AplError) -> Response:
        return refusal(503 if isinstance(error, StoreError) else 400, shown(str(error)))

    @app.exception_handler(HTTPException)
    def refuse(request: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    def reject(request: Request, error: RequestValidationError) -> Response:
        return refusal(422, shown("; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())))

    @app.get("/images/{image}")
    def image(image: str) -> Response:
        found = picture(labeller.collection, image, by_content=labeller.embeddings.is_from_folder)
        return found or refusal(404, "There is no such image.")

    @app.get("/")
    @app.get("/{name}")
    def page(name: str = "index.html") -> Response:
        if name not in static:
            return refusal(404, "There is no such page.")
        return Response(static[name].read_bytes(), media_type=_TYPES.get(name.rpartition(".")[2]))

    return app


def _api(labeller: Labeller, facts: Json) -> APIRouter:
    project = labeller.database.fact("id")

    async def same_project(x_project: Annotated[str | None, Header()] = None) -> None:
        if x_project not in (None, project):
            raise HTTPException(410, "This tab belongs to other images. Start `apl label` on those again, or reload.")

    api = APIRouter(dependencies=[Depends(same_project)])

    @api.get("/state")
    def state() -> Json:
        with labeller.database.transaction(write=False):
            progress, batch, last = labeller.progress(), labeller.batch(), labeller.answers.last()
        return facts | {
            "project": project,
            "progress": dataclasses.asdict(progress) | {"counts": list(progress.counts.items())},
            "batch": list(map(_item, batch)),
            "last": last and vars(last) | {"name": shown(labeller.collection.names[last.image][0])},
        }

    @api.post("/batch")
    def next_batch() -> Json:
        labeller.ask()
        return state()

    @api.post("/answer")
    def answer(told: Told) -> Json:
        if told.image not in labeller.collection.names:
            raise HTTPException(404, "That image is not in the folder any more.")
        with labeller.database.transaction():
            if not labeller.answers.has(told.id):
                if (standing := labeller.answers.label_of(told.image)) not in (None, told.replacing, told.label):
                    raise HTTPException(409, f"Another tab has answered “{standing}” for that image. That is kept.")
                labeller.record(told.image, told.label, told.source, told.id)
        return state()

    @api.post("/undo")
    def undo(undone: Undone) -> Json:
        labeller.answers.undo(undone.id)
        return state()

    @api.post("/unskip")
    def unskip() -> Json:
        labeller.unskip()
        return state()

    @api.post("/add-class")
    def add_class(named: Named) -> Json:
        return {"added": labeller.add_class(named.name)} | state()

    @api.post("/remove-class")
    def remove_class(named: Named) -> Json:
        labeller.remove_class(named.name)
        return state()

    @api.get("/review")
    def review(label: str | None = None) -> Json:
        listed = labeller.review()[:_MOST_LISTED] if label is None else labeller.answered(label, _MOST_LISTED)
        return {"items": list(map(_item, listed))}

    return api


def _item(question: Question) -> Json:
    return {"id": question.id, "name": shown(question.name), "guesses": question.guesses, "label": question.label}
