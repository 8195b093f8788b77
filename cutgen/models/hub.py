"""Fetches a model's files from Hugging Face. Planning needs only the small JSON ones."""

from pathlib import Path

from cutgen.core.errors import MachineLacks, Refused

_NOT_FOUND = 404
_NO_SUCH_MODEL = (401, 403, _NOT_FOUND)  # the Hub does not tell a private model from a missing one


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def fetch_config(name: str) -> Path:
    """Returns the path of the model's config.json in Hugging Face's own cache."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        raise Refused(f"{name} is gated. Accept its licence on Hugging Face, and set HF_TOKEN.") from None
    except Exception as error:  # its HTTP library, and so that library's errors, differ between releases
        if isinstance(error, errors.HFValidationError) or _status(error) in _NO_SUCH_MODEL:
            raise Refused(
                f"{name} is neither a file or folder here nor a Hugging Face model with a config.json. "
                "Check the spelling; a private model needs HF_TOKEN."
            ) from None
        raise MachineLacks(
            f"{name} is not a file or folder here, and Hugging Face did not supply it ({_cause(error)}). "
            "Check the name and the network, or give the path of its config.json."
        ) from None


def _cause(error: BaseException) -> str:
    error = error.__cause__ or error
    return f"HTTP {status}" if (status := _status(error)) else str(error).partition("\n")[0].rstrip(".")


def fetch_beside(name: str, config: Path, file: str) -> Path | None:
    """Returns the path of another file of the config's revision, or None if the Hub has answered 404 for it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = config.parent.name
    if cached := try_to_load_from_cache(name, file, revision=revision):
        return Path(cached) if isinstance(cached, str) else None  # the cache remembers a 404
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:
        if _NOT_FOUND in (_status(error), _status(error.__cause__)):  # the library wraps a mirror's plain 404
            return None
        raise MachineLacks(
            f"cannot tell whether {name} is quantised, because Hugging Face did not supply {file} ({_cause(error)}). "
            "Try again with the network, give the model's folder, or give --dtype to plan it unquantised."
        ) from None


def fetch_weights(name: str, config: Path) -> Path:
    """Returns the folder of the config's revision, with its safetensors in the layout that transformers reads."""
    from huggingface_hub import snapshot_download

    wanted = ["model*.safetensors", "model.safetensors.index.json", "gptq_model*.safetensors", "generation_config.json"]
    try:
        return Path(snapshot_download(name, revision=config.parent.name, allow_patterns=wanted))
    except Exception as error:
        raise MachineLacks(
            f"Hugging Face did not supply the weights of {name} ({_cause(error)}). "
            "Check the network and the free space, or give the model's folder."
        ) from None
