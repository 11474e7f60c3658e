from labelling.colours import CLASSES, paint

from apl_perf.label_accuracy import label_once, true_classes


def test_the_accuracy_benchmark_answers_from_the_folders_and_scores_the_rest(tmp_path):
    for colour, word in zip(CLASSES, ("ruby", "jade", "lapis"), strict=True):
        paint(tmp_path / "gems" / word, [colour])
    files = true_classes(str(tmp_path / "gems"), None)
    right, wrong = (label_once(files, 0, answers=15, share=1, mistakes=rate, keywords={}) for rate in (0, 1))
    assert (right.zero_shot < 0.7, right.accuracy, right.mistakes) == (True, 1, 0)
    assert (wrong.accuracy < 0.5, wrong.mistakes) == (True, 15)
