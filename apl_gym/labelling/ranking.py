"""The predictions for a project's unanswered images, by class and from the surest to the least sure."""

from collections.abc import Iterable, Sequence

from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.labelling.store import Answer
from apl_gym.learners.classifier import Prediction


def rank_by_class(
    predictions: Iterable[Prediction], collection: ImageCollection, names: Sequence[str], answers: Iterable[Answer]
) -> dict[str, list[Prediction]]:
    """Group the predictions for the images that have no answer.

    Args:
        predictions: One for each file, with the image's name as its `path`.
        collection: The images. Of several copies, only the first is kept.
        names: The classes.
        answers: The current answers.

    Returns:
        The predictions by label, the surest first. Every class and "(none of these)" has a list, if only an empty one.
    """
    ranked: dict[str, list[Prediction]] = {name: [] for name in (*names, NONE_OF_THESE)}
    passed = {answer.image for answer in answers}
    for prediction in predictions:
        if (image := collection.ids[str(prediction.path)]) not in passed:
            passed.add(image)
            ranked[prediction.label].append(prediction)
    return {name: sorted(group, key=lambda each: -each.confidence) for name, group in ranked.items()}
