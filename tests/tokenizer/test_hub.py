"""The Hub's own client, against a Hub on loopback."""

import pytest
from huggingface_hub import constants, file_download

from nemo_fim import FIMError, load_tokenizer
from tests.support.server import MODEL, serve


@pytest.fixture
def hub(kit, tmp_path, monkeypatch):
    with serve() as server:
        server.model_files = {path.name: path.read_bytes() for path in kit.path.iterdir()}
        address = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _seconds: None)  # between its retries
        yield server


def test_settings_that_do_not_download_are_an_error(hub):
    hub.model_files["tokenizer_config.json"] = 503
    with pytest.raises(FIMError, match=r"tokenizer_config\.json did not download"):
        load_tokenizer(MODEL)


def test_a_tokenizer_in_the_cache_loads_while_the_hub_is_down(hub, kit):
    assert load_tokenizer(MODEL).fingerprint == kit.tokenizer.fingerprint
    hub.model_files = dict.fromkeys([*hub.model_files, "special_tokens_map.json", "chat_template.jinja"], 503)
    assert load_tokenizer(MODEL).bos == kit.tokenizer.bos


def test_a_mirrors_bare_404_means_that_a_file_is_absent(hub, kit):
    hub.model_files["special_tokens_map.json"] = 404
    assert load_tokenizer(MODEL).fingerprint == kit.tokenizer.fingerprint
