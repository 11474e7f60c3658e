"""Readers of the three named sets that only JoAPR uses: SUN397, UCF101 and Food-101N.

Each takes the set's folder and the folder of its images, as those in `layouts` do.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from apl_gym.data.image_folders import FolderTree, folder_name
from apl_gym.data.images import SUFFIX_PATTERN
from apl_gym.data.layouts import Listing
from apl_gym.data.source import ImageList
from apl_gym.errors import InputError
from apl_gym.utils.text import first_few, folded, read_text

FOOD101_TEST_LIST, FOOD101_IMAGES = "food-101/meta/test.txt", "food-101/images"

_FOOD_POOL_SHARE, _FOOD_VAL_SHARE = 0.2, 0.05
_UCF_VAL_SHARE = 0.2
_UCF_TEST_GROUPS = range(1, 8)  # as in the first official split
_UCF_CLIP = r"(?P<clip>v_\w+_g(?P<group>\d+)_c\d+)"
_UCF_FRAME = re.compile(rf"(?P<action>[^/]+)/{_UCF_CLIP}(?:{SUFFIX_PATTERN})", re.IGNORECASE)


class _LineForm(NamedTuple):
    pattern: str
    example: str


_SUN_CLASS = _LineForm(r"/?(?P<scene>\w(?:/[\w-]+)+)/?", "/a/abbey")
_SUN_IMAGE = _LineForm(rf"/?(?P<name>(?P<scene>.+)/[^/]+(?:{SUFFIX_PATTERN}))", "/a/abbey/sun_a.jpg")
_UCF_VIDEO = _LineForm(rf"(?P<action>\w+)/{_UCF_CLIP}\.\w+(?:\s+\d+)?", "Archery/v_Archery_g08_c01.avi")
_FOOD_IMAGE = _LineForm(r"(?P<name>(?P<dish>[\w -]+)/[\w-]+)(?:\.jpg)?", "apple_pie/1011328")


def read_sun397(folder: Path, images: Path) -> Listing:
    """List SUN397 by its first official partition, or whole if that is absent, as in torchvision's layout."""
    places = (folder, images, images.parent, images.parent / "Partitions")
    class_list = _folder_with(["ClassName.txt"], places) or folder
    scenes = list(dict.fromkeys(line["scene"] for line in _read_list(class_list / "ClassName.txt", _SUN_CLASS)))
    labels = {scene: label for label, scene in enumerate(scenes)}
    files = {"pool": "Training_01.txt", "test": "Testing_01.txt"}
    if lists := _folder_with(files.values(), places):
        parts = {}
        for part, file in files.items():
            listed = {line["name"]: line["scene"] for line in _read_list(lists / file, _SUN_IMAGE)}
            if unknown := sorted(set(listed.values()) - labels.keys()):
                raise InputError(f"{file} has images of {first_few(unknown)}, which ClassName.txt does not list.")
            parts[part] = [(name, labels[scene]) for name, scene in listed.items()]
    else:
        tree = FolderTree(images)
        parts = {"pool": [(name, labels[scene]) for scene in scenes for name in tree.children(f"{scene}/")[1]]}
    return _listing([" ".join(reversed(scene.split("/")[1:])) for scene in scenes], parts)


def read_ucf101(folder: Path, images: Path) -> Listing:
    """List UCF101's frames, with the first official split's test set.

    The clips of one group are cut from one video, so validation takes whole groups: the last fifth of each class's.
    """
    frames = _ucf_frames(images)
    files = ("trainlist01.txt", "testlist01.txt")
    if lists := _folder_with(files, [place / "ucfTrainTestlist" for place in (folder, images.parent)]):
        train, test = (_read_list(lists / file, _UCF_VIDEO) for file in files)
    else:
        train = [frame for frame in frames.values() if int(frame["group"]) not in _UCF_TEST_GROUPS]
        test = [frame for frame in frames.values() if int(frame["group"]) in _UCF_TEST_GROUPS]
    groups = defaultdict(set)
    for clip in train:
        groups[_action_name(clip)].add(int(clip["group"]))
    held_out = {name: sorted(own, reverse=True)[: round(_UCF_VAL_SHARE * len(own))] for name, own in groups.items()}
    # This is the order of the set's own classInd.txt.
    actions = sorted({_action_name(clip) for clip in (*train, *test)}, key=lambda name: name.replace("_", "").lower())
    parts: dict[str, dict[str, int]] = {"pool": {}, "val": {}, "test": {}}
    for listed_as, clips in (("pool", train), ("test", test)):
        for clip in clips:
            action, frame = _action_name(clip), frames.get(clip["clip"].lower())
            part = "val" if listed_as == "pool" and int(clip["group"]) in held_out[action] else listed_as
            # A missing frame stays in the list, to be reported or skipped as any unreadable image is.
            parts[part][frame.string if frame else f"{action}/{clip['clip']}.jpg"] = actions.index(action)
    return _listing(actions, {part: sorted(labels.items()) for part, labels in parts.items()})


def read_food101n(folder: Path, images: Path) -> Listing:
    """List a fixed draw of each class of Food-101N, and the test set of the Food-101 beside it.

    The draw follows the files' names, so that the three quarters that it leaves out are never opened.
    """
    tree, root = FolderTree(images), folder.parent
    dishes = sorted(map(folder_name, tree.children()[0]), key=folded)
    labels = {folded(dish): label for label, dish in enumerate(dishes)}
    tested = {line["name"]: folded(line["dish"]) for line in _read_list(root / FOOD101_TEST_LIST, _FOOD_IMAGE)}
    if unknown := sorted(labels.keys() - tested.values()):
        raise InputError(f"These of its classes are not in {root / FOOD101_TEST_LIST}: {first_few(unknown)}.")
    if twice := [dish for label, dish in enumerate(dishes) if labels[folded(dish)] != label]:
        raise InputError(f"These classes have a second folder, in another spelling: {first_few(twice)}.")
    parts: dict[str, list[tuple[str, int]]] = {"pool": [], "val": []}
    start = images.relative_to(root).as_posix()
    for label, dish in enumerate(dishes):
        names = sorted(tree.images(f"{dish}/"), key=_random_rank)
        n_pool, n_val = (round(share * len(names)) for share in (_FOOD_POOL_SHARE, _FOOD_VAL_SHARE))
        for part, drawn in (("pool", names[:n_pool]), ("val", names[n_pool : n_pool + n_val])):
            parts[part] += ((f"{start}/{name}", label) for name in drawn)
    parts["test"] = [(f"{FOOD101_IMAGES}/{name}.jpg", labels[dish]) for name, dish in tested.items() if dish in labels]
    return _listing(dishes, parts)._replace(root=root)


def _ucf_frames(images: Path) -> dict[str, re.Match[str]]:
    """Return the frames by their clips' names, in small letters: HandstandPushups is also spelt HandStandPushups."""
    tree = FolderTree(images)
    frames: dict[str, re.Match[str]] = {}
    for name in tree.images(""):
        if not (frame := _UCF_FRAME.fullmatch(name)):
            raise InputError(f"{name} is not named after a clip, as Archery/v_Archery_g08_c01.jpg is.")
        if (first := frames.setdefault(frame["clip"].lower(), frame)) is not frame:
            raise InputError(f"{first.string} and {name} are of the same clip. Keep one.")
    if not frames:
        raise InputError(f"{images} {tree.lack_of_images()}. It needs the middle frame of each video.")
    return frames


def _action_name(clip: re.Match[str]) -> str:
    """Spell a clip's class as CoOp's folders do: Apply_Eye_Makeup."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", re.sub("Hand_?Stand", "Handstand", clip["action"]))


def _random_rank(name: str) -> bytes:
    return hashlib.blake2b(os.fsencode(name.rpartition("/")[2]), digest_size=8).digest()


def _folder_with(files: Collection[str], places: Iterable[Path]) -> Path | None:
    """Return the first place with any of the files, so that half a split is an error and is not passed over."""
    return next((place for place in places if any((place / file).exists() for file in files)), None)


def _read_list(file: Path, form: _LineForm) -> list[re.Match[str]]:
    pattern, matches = re.compile(form.pattern, re.IGNORECASE), []
    for number, line in enumerate(map(str.strip, read_text(file).lines), 1):
        if match := pattern.fullmatch(line.replace("\\", "/")):
            matches.append(match)
        elif line:
            raise InputError(f"Line {number} of {file} is {line[:80]!r}, where one like {form.example!r} belongs.")
    if not matches:
        raise InputError(f"{file} is empty.")
    return matches


def _listing(class_names: list[str], parts: Mapping[str, Sequence[tuple[str, int]]]) -> Listing:
    return Listing(class_names, {part: ImageList.from_pairs(pairs) for part, pairs in parts.items()})
