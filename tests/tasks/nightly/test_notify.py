import json
import logging
import socket

import pytest

from tests.flows.processes import endpoint
from tilewright.kernels.errors import InputError
from tilewright.tasks.nightly.notify import check_urls, notify
from tilewright.tasks.suite.suite import read_settings

SECRET = "hunter2secret"


def test_each_url_gets_the_message_and_one_that_fails_is_named_by_its_place(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with endpoint() as inbox, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HOOK", f"json://127.0.0.1:{inbox.server_port}/{SECRET}")
        urls = [f"json://127.0.0.1:{unheard.getsockname()[1]}/{SECRET}", f"nonsense://{SECRET}", "$HOOK"]

        troubles = notify(urls, "title", "1 <faster>", "warning")

    ((path, _, body),) = inbox.requests
    assert path == f"/{SECRET}" and json.loads(body).items() >= {"message": "1 <faster>", "type": "warning"}.items()
    assert ["URL 1" in troubles[0], "URL 2" in troubles[1]] == [True, True] and len(troubles) == 2
    assert SECRET not in caplog.text + str(troubles)


@pytest.mark.parametrize(
    "value", [f'"nonsense://{SECRET}"', f'[["json://{SECRET}"]]', f'{{a = "{SECRET}"}}', '"$UNSET_"']
)
def test_a_mistake_is_named_without_the_secret(tmp_path, value):
    (tmp_path / "suite.toml").write_text(f"notify = {value}")

    with pytest.raises(InputError, match="notify: ") as raised:
        check_urls(read_settings(tmp_path / "suite.toml").notify)

    assert SECRET not in str(raised.value)
