import pytest
from huggingface_hub import constants

from benchlock.models import download
from standins import servers


@pytest.fixture
def hub(empty_cache, tmp_path, monkeypatch):
    """No time passes between attempts. `waits` has the seconds that a rate limit would cost."""
    with servers.running(servers.Hub()) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "theirs"))
        monkeypatch.setattr(download.time, "sleep", lambda _: None)
        server.waits = []
        monkeypatch.setattr(
            download, "_wait_for_rate_limit", lambda *why: server.waits.append(why[2])
        )
        yield server
