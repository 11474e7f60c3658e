"""The Hugging Face hub: which commit it serves, and why a download from it failed."""

import functools
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KINDS_OF_NAMES = (
    "`backbone` (--backbone) takes an open_clip name:tag, a transformers id such as google/siglip-base-patch16-224, "
    "or a local folder."
)
_ANSWER_SECONDS = 2  # all that a warm cache waits where the network swallows requests
_LOG_IN = "log in with `hf auth login`, or set $HF_TOKEN"
_WITHOUT_NETWORK = (
    "Or give `backbone` (--backbone) a local folder. On the demo bank or an embedding file, `--learner residual` "
    "needs no model and no network."
)


@functools.cache
def latest_commit(repo: str, file: str) -> str | None:
    """Return the commit from which a file would be loaded: the hub's, or else the downloaded one, or else None.

    The hub is asked once in a process, and never if `$HF_HUB_OFFLINE` is set.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        return get_hf_file_metadata(hf_hub_url(repo, file), timeout=_ANSWER_SECONDS).commit_hash
    except Exception:  # the errors of the hub's HTTP client share no narrower base with its own
        path = try_to_load_from_cache(repo, file)
        return Path(path).parents[file.count("/")].name if isinstance(path, str) else None


def explain_failure(error: BaseException) -> str | None:
    """Say what to do about an error that a request to the hub caused, or return None if it has another cause.

    open_clip and transformers wrap the hub's errors in plain ones, whose texts may blame the wrong thing.
    """
    from huggingface_hub import errors

    def find(*kinds: type[BaseException]) -> Any:
        return next((cause for cause in _causes(error) if isinstance(cause, kinds)), None)

    if find(errors.GatedRepoError):  # before its base class, RepositoryNotFoundError
        return f"it is gated. Ask for access on its page at the Hugging Face hub, and then {_LOG_IN}."
    refusal = find(errors.HfHubHTTPError)
    status = refusal.response.status_code if refusal else None
    if status == 401 or find(errors.RepositoryNotFoundError, errors.HFValidationError):  # 401 hides what is private
        return (
            "no folder and no public model on the Hugging Face hub has this name. Check its spelling. "
            f"For a private model, {_LOG_IN}. {KINDS_OF_NAMES}"
        )
    if refusal:
        if isinstance(refusal, errors.RemoteEntryNotFoundError):
            file = str(refusal.response.url).rpartition("/")[2]
            return (
                f"the hub has the model, but not its {file}. Weights must be safetensors, and the name of an "
                "open_clip model is hf-hub:ID, where that of a transformers model is the ID alone."
            )
        advice = f"Check your token: {_LOG_IN}." if status == 403 else "Try again later."
        return f"the Hugging Face hub refused the request, with HTTP status {status}. {advice}"
    if find(errors.OfflineModeIsEnabled):
        return f"it has not been downloaded, and $HF_HUB_OFFLINE forbids that. Unset it for one run. {_WITHOUT_NETWORK}"
    if find(errors.LocalEntryNotFoundError, ConnectionError, TimeoutError, socket.gaierror):
        return (
            "it has not been downloaded, and the Hugging Face hub cannot be reached. Check the network and any proxy. "
            f"{_WITHOUT_NETWORK}"
        )
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__
