"""The lists of images that the page scrolls through. Each keeps its order, whatever is answered after it was made."""

import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from apl_gym.errors import InputError
from apl_gym.labelling.project import Project
from apl_gym.utils.text import shown

Entries = Sequence[tuple[str, float | None]]
"""Image ids, each with the confidence of its prediction, if the list is of predictions."""

PAGE_SIZE = 200
_KEPT = 16


class Listings:
    """Makes a project's lists, keeps those that were used last, and gives them out page by page."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._lists: OrderedDict[str, Entries] = OrderedDict()
        self._ranking: tuple[object, dict[str, Entries]] = None, {}
        self._lock, self._ranking_lock = threading.Lock(), threading.Lock()

    def predicted(self, label: str | None) -> dict[str, Any]:
        """List the unanswered images that are predicted as a class, by default the first that has any."""
        ranked = self._ranked()
        label = label or next((name for name, entries in ranked.items() if entries), next(iter(ranked)))
        if label not in ranked:
            raise InputError(f"There is no class {label!r}.")
        return self._keep(label, ranked[label]) | {"sizes": [(name, len(entries)) for name, entries in ranked.items()]}

    def labelled(self, label: str) -> dict[str, Any]:
        """List the images that have a given answer, the latest first."""
        return self._keep(label, [(image, None) for image in self._project.answers.with_label(label)])

    def page(self, listing: str, number: int) -> list[dict[str, Any]] | None:
        """Give a page of a list, with the answers as they are now, or None if the list is no longer kept."""
        with self._lock:
            if listing not in self._lists:
                return None
            self._lists.move_to_end(listing)
            entries = self._lists[listing][number * PAGE_SIZE : (number + 1) * PAGE_SIZE]
        names, label_of = self._project.collection.names, self._project.answers.label_of
        with self._project.database.transaction(write=False):
            return [
                {"id": image, "name": shown(names[image][0]), "confidence": confidence, "label": label_of(image)}
                for image, confidence in entries
            ]

    def _ranked(self) -> dict[str, Entries]:
        """Rank the predictions once for all the requests that come meanwhile, since it can take many seconds."""
        project = self._project
        with self._ranking_lock:
            basis = project.classes, project.answers.current(), project.embeddings.ready
            if self._ranking[0] != basis:
                ranked: dict[str, Entries] = {
                    name: [(project.collection.ids[str(each.path)], each.confidence) for each in group]
                    for name, group in project.predictions_by_class().items()
                }
                self._ranking = basis, ranked
            return self._ranking[1]

    def _keep(self, label: str, entries: Entries) -> dict[str, Any]:
        listing = uuid.uuid4().hex
        with self._lock:
            self._lists[listing] = entries
            if len(self._lists) > _KEPT:
                self._lists.popitem(last=False)
        return {"id": listing, "label": label, "size": len(entries), "page_size": PAGE_SIZE}
