"""Fails if a new Ray changes the private API that Quintain uses. Ray Train's part is tested with the launcher."""

from ray._private import ray_constants, services

from quintain.engine.executors import ray_internals


def test_ray_still_has_the_options_that_keep_it_on_loopback(monkeypatch):
    for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        monkeypatch.setattr(ray_constants, name, True)  # which raises if there is no such option
    ray_internals.listen_on_loopback_only()
    assert not ray_constants.ENABLE_RAY_CLUSTER and not ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    assert services.get_node_ip_address() == "127.0.0.1"
