from labelling.colours import CLASSES, ColourBackbone, paint
from support import made_up_bank

from apl_gym.backbones import loading
from apl_gym.bank.npz import save_bank
from apl_perf.label_trust import label_trust
from apl_perf.labelling import simulate_labelling, true_classes


def test_the_accuracy_benchmark_answers_from_the_folders_and_scores_the_rest(tmp_path, monkeypatch):
    model = ColourBackbone()
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "load_backbone", lambda *_: model)
    for colour, word in zip(CLASSES, ("ruby", "jade", "lapis"), strict=True):
        paint(tmp_path / "gems" / word, [colour])
    files = true_classes(str(tmp_path / "gems"), None)
    right, wrong = (simulate_labelling(files, 0, answers=15, share=1, mistakes=rate, keywords={}) for rate in (0, 1))
    assert (right.zero_shot < 0.7, right.accuracy, right.mistakes) == (True, 1, 0)
    assert (wrong.accuracy < 0.5, wrong.mistakes) == (True, 15)


def test_the_trust_benchmark_scores_every_pool(tmp_path, capsys):
    files = [tmp_path / f"{seed}.npz" for seed in range(2)]
    for seed, file in enumerate(files):
        save_bank(made_up_bank(views=0, noise=0.1, seed=seed), file)
    label_trust(files, seeds=1, answers=20)
    rows = {line[:32].strip(): line[32:].split() for line in capsys.readouterr().out.splitlines()}
    accuracy, *_, caught, rejected = map(float, rows["kindred junk, all"])
    assert (len(rows), accuracy > 90, caught > 90, rejected < 5) == (13, True, True, True)
