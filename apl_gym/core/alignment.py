"""Judge without any label whether the class names say anything about the pool's images."""

import numpy as np

from apl_gym.bank.bank import unit_rows

# Chosen on the pools of nine data sets, with CLIP and SigLIP. Their true names give 2 to 19.
_BY_CHANCE, _TELLING = 1.2, 1.8
_ROWS = 1024


def alignment(pool: np.ndarray, text: np.ndarray) -> float:
    """Return 1 if images `(N, D)` vary mostly where the class embeddings `(K, D)` differ, falling to 0 if they do not.

    The measure is the images' variance along the classes' differences, over that along an average direction. For words
    that say nothing of the images it is about 1 or less. The thresholds hold for real image-text models only.
    """
    sample = np.asarray(pool[:: 1 + len(pool) // _ROWS])
    images, classes = (unit_rows(each, name).astype(np.float32) for each, name in ((sample, "pool"), (text, "text")))
    images, classes = images - images.mean(axis=0), classes - classes.mean(axis=0)
    by_chance = np.square(images).sum() * np.square(classes).sum() / text.shape[1]
    ratio = np.square(images @ classes.T).sum() / max(by_chance, 1e-12)
    return float(np.interp(ratio, (_BY_CHANCE, _TELLING), (0, 1)))
