import json
import subprocess
import sys

from apl_app.commands.studies import TRAINABLE_AGENTS
from apl_bench.studies import train

MISTAKES = {
    "train --agent lerned": "Did you mean 'learned'",
    "train --agent absent:Policy": "no module 'absent'",
    "train --learner resdual": "Did you mean 'residual'",
    "train --reward acuracy": "Did you mean 'accuracy'",
    "train --reward absent:Reward": "no module 'absent'",
    "train --oracle sloppy": "module:Class",
    "train --wrappers absent:Wrapper": "no module 'absent'",
    "train --rules margn": "Did you mean 'margin'",
    "train --set lerner=coop": "Did you mean 'learner'",
    "train --episods 3": "--episodes",
    "noise --learner resdual": "Did you mean 'residual'",
    "noise --noise pairs": "Did you mean 'pair'",
    "noise --training jopar": "training='jopar'",
    "noise --preset papr": "Did you mean 'paper'",
    "noise --set robust.warmup=1": "Did you mean 'robust.warm_up'",
    "noise --shot 1": "--shots",
}
PROGRAM = """
import json, sys
from typer.testing import CliRunner
from apl_app.cli import app

results = [CliRunner().invoke(app, words.split()) for words in sys.argv[1:]]
print(json.dumps([[[result.exit_code, result.output] for result in results], "torch" in sys.modules]))
"""


def test_a_misspelling_is_refused_before_torch_is_imported(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *MISTAKES], cwd=tmp_path, text=True)
    results, has_torch = json.loads(printed)
    for (status, output), message in zip(results, MISTAKES.values(), strict=True):
        assert status != 0
        assert message in output
    assert not has_torch
    assert not list(tmp_path.iterdir())


def test_the_command_knows_every_trainer():
    assert train.TRAINABLE_AGENTS == TRAINABLE_AGENTS
