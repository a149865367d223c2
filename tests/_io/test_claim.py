import socket
import threading

import pytest

from adacal_jax._io import claim


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(claim, "LEASE_EXPIRY_SECONDS", 1.0)


def test_a_claim_holds_while_it_beats(tmp_path, tmp_path_factory, monkeypatch):
    held, done = threading.Event(), threading.Event()

    def hold():
        with claim.lock_folder(tmp_path):
            held.set()
            done.wait()

    (holder := threading.Thread(target=hold)).start()
    held.wait()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("other_host")))
    try:
        with pytest.raises(claim.BusyError), claim.lock_folder(tmp_path):
            pass
    finally:
        done.set()
        holder.join()
    assert not list(tmp_path.iterdir())


def test_a_dead_hosts_claim_lapses(tmp_path):
    with claim.lock_folder(tmp_path):
        left = (tmp_path / ".lease").read_text().replace(socket.gethostname(), "elsewhere")
    (tmp_path / ".lease").write_text(left)
    with claim.lock_folder(tmp_path):
        assert "elsewhere" not in (tmp_path / ".lease").read_text()
