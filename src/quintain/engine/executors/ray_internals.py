"""Every use of Ray's private API."""


def listen_on_loopback_only() -> None:
    """Sets two options that Ray reads from the environment on import, which the program may have done already."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
