import pytest
from labelling.colours import CLASSES, ColourBackbone, paint

from apl_agents.labeller import Labeller
from apl_gym.backbones import loading


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Stands for every backbone but one in a folder."""
    model, load = ColourBackbone(), loading.load_backbone
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(loading, "load_backbone", lambda name, *rest: load(name, *rest) if name[0] == "/" else model)
    return model


@pytest.fixture
def photos(tmp_path):
    return paint(tmp_path / "photos")


@pytest.fixture
def start(photos):
    """Opens the photos, as `apl label` would at each start."""
    opened = []

    def start(classes=CLASSES, data=photos, **keywords):
        opened.append(Labeller(data, classes, **{"query_size": 4, **keywords}))
        return opened[-1]

    yield start
    for labeller in opened:
        labeller.close()
