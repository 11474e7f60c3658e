from pathlib import Path

import numpy as np
import pytest
import torch

from apl_gym.backbones import loading
from apl_gym.backbones.identity import Identity, Revision
from apl_gym.bank.build import open_bank
from apl_gym.config.env_settings import BankSettings


class CountingBackbone:
    """Its embedding is the picture itself at 4 × 4, so that a test can work out the right vector."""

    logit_scale = 50.0
    image_size = 8
    revision = Revision.of_folder(Path("no such folder"))  # which never changes

    def __init__(self):
        self.loads = self.images = 0
        self.before_batch = lambda: None

    def load(self, name, *_):
        self.identity = Identity(f"stand-in:{name}", "")
        self.loads += 1
        return self

    def preprocess(self, image):
        return torch.tensor(np.asarray(image.resize((4, 4)), np.float32).ravel() - 127.5)

    def encode_images(self, batch):
        self.before_batch()
        self.images += len(batch)
        return batch / batch.norm(dim=1, keepdim=True)

    def encode_text(self, texts):
        vectors = torch.tensor(np.array([np.random.default_rng(list(text.encode())).normal(size=48) for text in texts]))
        return (vectors / vectors.norm(dim=1, keepdim=True)).float()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(monkeypatch):
    model = CountingBackbone()
    monkeypatch.setattr(loading, "_load", model.load)
    return model


@pytest.fixture
def opened():
    return lambda data, **settings: open_bank(BankSettings(data=data, **settings))


@pytest.fixture
def assert_same():
    def assert_same(bank, expected, atol=0.0, but=("name",)):
        for name, value in vars(expected).items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                np.testing.assert_allclose(getattr(bank, name), value, rtol=0, atol=atol, err_msg=name)
            elif name not in but:
                np.testing.assert_array_equal(getattr(bank, name), value, err_msg=name)

    return assert_same
