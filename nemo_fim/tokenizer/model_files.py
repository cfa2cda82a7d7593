"""Finds one of a model's files, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from nemo_fim.errors import FIMError


def find_file(model: str, file_name: str) -> Path | None:
    """None if the model has no such file. A Hub that does not say so is an error, since the file may matter."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder / file_name if (folder / file_name).is_file() else None
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(model, file_name))
    except Exception as error:  # the hub's errors share no base class across its versions
        if _is_answered_absent(error) or _is_answered_absent(error.__cause__):
            return None
        if type(error).__name__ == "LocalEntryNotFoundError":  # the Hub gave no answer, and the cache has no copy
            is_known_absent = try_to_load_from_cache(model, file_name) is not None
            # Offline, the cache is all there is, and a client saves only the files that it needed.
            if is_known_absent or (constants.HF_HUB_OFFLINE and file_name != "tokenizer_config.json"):
                return None
        raise FIMError(
            f"{model!r} is not a file or folder, and its {file_name} did not download from huggingface.co "
            f"({type(error).__name__}). Check the name, set HF_TOKEN if the model is gated, and try again. "
            "With HF_HUB_OFFLINE=1, only the cache is used."
        ) from None


def _is_answered_absent(error: BaseException | None) -> bool:
    """The Hub says what it did not find. A mirror may give a bare 404."""
    answer = getattr(error, "response", None)
    if answer is None or answer.status_code != 404:
        return False
    return answer.headers.get("X-Error-Code", "EntryNotFound") == "EntryNotFound"
