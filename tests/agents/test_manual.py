import re
from pathlib import Path

import gymnasium as gym
import pytest


@pytest.mark.parametrize("page", ["agents.md", "psp.md"])
def test_the_manuals_code_runs(page, make_env, monkeypatch, tmp_path):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    small = make_env().spec  # in place of the demo bank, for speed
    monkeypatch.setitem(gym.registry, "APL-Demo-v0", small)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
