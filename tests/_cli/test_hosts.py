import jax
import pytest

from adacal_jax._cli.hosts import Hosts


@pytest.mark.parametrize(("address", "bound"), [("127.0.0.1:99", "127.0.0.1:99"), ("node1:99", None)])
def test_the_coordinator_binds_as_jax_would_except_on_loopback(monkeypatch, address, bound):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    Hosts(coordinator=address, num_processes=2, process_id=0).connect()
    assert [options.get("coordinator_bind_address") for options in calls] == [bound]
