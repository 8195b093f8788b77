"""Fetches a model's small JSON files from Hugging Face, never its weights."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cutgen.errors import MachineLacks, Refused


def fetch(name: str, optional: Iterable[str]) -> Path:
    """Returns the config.json in Hugging Face's own cache. Those of the `optional` files that exist lie beside it."""
    from huggingface_hub import errors, hf_hub_download

    try:
        config = Path(hf_hub_download(name, "config.json"))
        for file in optional:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(name, file, revision=config.parent.name)
    except errors.GatedRepoError:
        raise Refused(f"{name} is gated. Accept its licence on Hugging Face, and set HF_TOKEN.") from None
    except errors.LocalEntryNotFoundError:
        raise MachineLacks(
            f"{name} is not a file or folder here, and Hugging Face did not supply it. "
            "Check the name and the network, or give the path of its config.json."
        ) from None
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError):
        raise Refused(
            f"{name} is neither a file or folder here nor a Hugging Face model with a config.json. "
            "Check the spelling; a private model needs HF_TOKEN."
        ) from None
    except OSError as error:
        raise MachineLacks(f"cannot fetch {name}'s config.json: {error}. Give its path instead.") from None
    return config
