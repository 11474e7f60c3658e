"""A task that a test can judge by eye: pictures of one colour each, and a backbone that sees colours."""

import zlib

import numpy as np
import torch
from PIL import Image

from apl_gym.backbones.identity import Identity

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220), "yellow": (220, 220, 30)}
CLASSES = ["red", "green", "blue"]


def swatch(colour, seed):
    noise = np.random.default_rng(zlib.crc32(f"{colour} {seed}".encode())).normal(scale=30, size=(2, 2, 3))
    return Image.fromarray((COLOURS[colour] + noise).clip(0, 255).astype(np.uint8)).resize((16, 16), 0)


def paint(folder, colours=CLASSES, count=12):
    folder.mkdir(parents=True, exist_ok=True)
    for colour in colours:
        for number in range(count):
            swatch(colour, number).save(folder / f"{colour}-{number}.png")
    return folder


def truth(name):
    return name.rpartition("/")[2].partition("-")[0]


def answer_batch(labeller):
    batch = labeller.ask()
    for question in batch:
        labeller.tell(question, truth(question.name))
    return batch


class ColourBackbone:
    logit_scale = 10.0
    image_size = 8
    identity = Identity("stand-in:colours", "")

    def __init__(self):
        self.images = 0

    def preprocess(self, image):
        return torch.tensor(np.asarray(image.resize((2, 2), 0), np.float32).ravel() - 127.5)

    def encode_images(self, batch):
        self.images += len(batch)
        return torch.nn.functional.normalize(batch, dim=1)

    def encode_text(self, texts):
        def vector(text):
            named = [np.tile(value, 4) - 127.5 for colour, value in COLOURS.items() if f" {colour}." in text]
            return named[0] if named else np.random.default_rng(list(text.encode())).normal(size=12)

        return torch.nn.functional.normalize(torch.tensor(np.array(list(map(vector, texts)))).float(), dim=1)
