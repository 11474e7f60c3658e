from labelling.colours import CLASSES, ColourBackbone, paint

from apl_gym.backbones import loading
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
