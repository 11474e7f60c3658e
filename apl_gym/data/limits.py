"""The largest input that is accepted. Each limit is checked before the work that it guards."""

from apl_gym.errors import InputError

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 2 * 10**9
MAX_CLASSES = 50_000
MAX_CLASS_NAME = 200
MAX_CLASS_LIST_BYTES = 20 * 10**6
MAX_EMBEDDING_BYTES = 128 * 10**9


def check_class_count(count: int, hint: str = "") -> None:
    if count < 2:
        raise InputError(
            f"At least two classes are needed, but there {'is one' if count else 'are none'}. {hint}".strip()
        )
    if count > MAX_CLASSES:
        raise InputError(f"There are {count:,} classes; the limit is {MAX_CLASSES:,}.")
