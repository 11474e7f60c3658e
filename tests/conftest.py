import gc
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"

# The tests run in a process for each core, whose threads would fight. This must come before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(STARTUP))))


def pytest_collection_finish():
    gc.freeze()  # or each full collection goes through all of torch's objects again


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("APL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("APL_DATA", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def uncompiled_tianshou():
    """Runs Tianshou's Numba kernels as plain Python, since each process would take ten seconds to compile them."""
    for module in map(sys.modules.get, ("tianshou.algorithm.algorithm_base", "tianshou.data.buffer.manager")):
        for name, value in vars(module).items() if module else ():
            if hasattr(value, "py_func"):
                setattr(module, name, value.py_func)


@pytest.fixture
def untimed_runs(request, monkeypatch):
    """Comparisons skip the trials behind their estimate of the time, unless the test is marked `timed`."""
    from apl_bench.runner import session

    estimate = session.seconds_by_setup

    def only_for_dry_runs(jobs, plan, *, dry_run=False):
        return estimate(jobs, plan, dry_run=True) if dry_run else {job.setup.id: [] for job in jobs}

    if not request.node.get_closest_marker("timed"):
        monkeypatch.setattr(session, "seconds_by_setup", only_for_dry_runs)


def pytest_configure(config):
    config.addinivalue_line("markers", "timed: its comparisons estimate their time, as a user's do")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The folder of a random open_clip model with 16 dimensions."""
    from tiny_models import save_open_clip, tiny_clip_config

    return save_open_clip(tmp_path_factory.mktemp("tiny_clip"), tiny_clip_config())


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    """The folder of a random transformers SigLIP model with 32 dimensions."""
    from tiny_models import save_siglip

    return save_siglip(tmp_path_factory.mktemp("tiny_siglip"))


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    """A data set of three colours, with 36 / 9 / 15 images. It must not be changed."""
    from support import paint_data_set

    return paint_data_set(tmp_path_factory.mktemp("painted"))


@pytest.fixture
def painted_env(painted, tiny_clip):
    """Makes an environment on those images."""
    from apl_gym import ActivePromptEnv

    usual = {"data": painted, "backbone": tiny_clip, "precision": "fp32", "device": "cpu", "views": 1, "rounds": 2}
    return lambda learner, **keywords: ActivePromptEnv(learner=learner, **usual | keywords)


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no `chromium` on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def fetched(name):
    from apl_gym.backbones.loading import load_backbone
    from apl_gym.errors import BackboneError

    try:
        load_backbone(name)
    except BackboneError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"{name} cannot be fetched")
    return name


@pytest.fixture(scope="session")
def siglip():
    """The name of the real SigLIP model."""
    return fetched("google/siglip-base-patch16-224")


@pytest.fixture(scope="session")
def clip():
    """The name of OpenAI's CLIP ViT-B/32."""
    return fetched("ViT-B-32:openai")


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip("the real data sets are not in ../shared/data")
    return SHARED / name


@pytest.fixture(scope="session")
def shared_splits():
    return shared("splits")


@pytest.fixture(scope="session")
def shared_descriptions():
    return shared("descriptions")


@pytest.fixture(scope="session")
def shared_data(tmp_path_factory, worker_id):
    """A data root with real images and embedding files, which the processes of one run share."""
    script, base = shared("unpack.py"), tmp_path_factory.getbasetemp()
    root = (base.parent if worker_id != "master" else base) / "shared_data"
    with FileLock(f"{root}.lock"):
        if not root.exists():
            subprocess.run([sys.executable, script, staging := base / "unpacking"], check=True, capture_output=True)
            staging.rename(root)
    return root
