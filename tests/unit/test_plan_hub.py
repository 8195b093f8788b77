"""Plans of models named on Hugging Face, with a stand-in for its client."""

from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.configs import FP8_BLOCKS, LLAMA, write_model
from tests.tiny_models import fetch_or_skip

OFFLINE = LocalEntryNotFoundError("not in the cache")


def http_error(status):
    error = OSError(status)
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.fixture
def hub(cli, monkeypatch):
    """Serves the folder `snapshot`. Any other file raises `failure`, and the cache says `cached` of it."""
    state = SimpleNamespace(failure=http_error(404), cached=None)

    def download(name, file, revision=None):
        if not Path("snapshot", file).exists():
            raise state.failure
        return Path("snapshot", file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: state.cached)
    return state


def first_type(cli, *flags):
    return cli("plan", "org/small", *flags, "--json")[1]["layers"][0]["b_dtype"]


def test_a_name_fetches_the_config_and_its_sidecars(cli, hub):
    assert "neither a file or folder here nor a Hugging Face model" in cli("plan", "org/small")[1]
    write_model(LLAMA, "snapshot")
    assert first_type(cli) == "bf16"
    write_model(LLAMA, "snapshot", quantize_config={"bits": 4, "group_size": 32})
    assert first_type(cli) == "int4"


@pytest.mark.parametrize("failure", [http_error(503), http_error(403), OFFLINE], ids=str)
def test_only_a_404_means_that_there_is_no_sidecar(cli, hub, failure):
    write_model(LLAMA, "snapshot")
    hub.failure = failure
    status, text = cli("plan", "org/small")
    assert (status, "did not supply hf_quant_config.json" in text) == (3, True)
    assert first_type(cli, "--dtype", "fp16") == "fp16"
    hub.cached = huggingface_hub._CACHED_NO_EXIST
    assert first_type(cli) == "bf16"


def test_a_mirrors_404_arrives_wrapped(cli, hub):
    write_model(LLAMA, "snapshot")
    hub.failure = huggingface_hub.errors.LocalEntryNotFoundError("cannot find the requested files")
    hub.failure.__cause__ = http_error(404)
    assert first_type(cli) == "bf16"


def test_a_config_with_its_own_settings_needs_no_sidecar(cli, hub):
    write_model(LLAMA | {"quantization_config": FP8_BLOCKS}, "snapshot")
    hub.failure = OFFLINE
    assert first_type(cli) == "e4m3"


def test_a_failing_hub_is_not_called_a_misspelling(cli, hub):
    hub.failure = http_error(503)
    status, text = cli("plan", "org/small")
    assert (status, "HTTP 503" in text) == (3, True)


def test_a_test_skips_with_the_reason_when_its_model_cannot_be_had(monkeypatch):
    def refuse(name):
        raise OSError(f"403 Forbidden:\n{name}")

    monkeypatch.setattr(pytest.importorskip("transformers").AutoModelForCausalLM, "from_pretrained", refuse)
    with pytest.raises(pytest.skip.Exception, match=r"needs some/model .*: 403 Forbidden: some/model"):
        fetch_or_skip("some/model")
