"""Runs the training loop on each rank under Ray Train."""

import os
import signal
import tempfile
import threading
import uuid
from typing import Any

import torch
import torch.distributed as dist

from quintain.engine import cluster
from quintain.errors import QuintainError, cause
from quintain.progress import counted, say
from quintain.training.loop import Job, run_rank


def _on_worker(config: dict[str, Any]) -> None:
    import ray.train.torch

    context, device = ray.train.get_context(), ray.train.torch.get_device()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if config["rendezvous"] and world_size > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{config['rendezvous']}", rank=rank, world_size=world_size)
    run_rank(config["job"], rank, world_size, device)


def _scaling(ray: Any, workers: int | None, batch_size: int) -> Any:
    """All of the cluster's GPUs if it has any, and otherwise CPUs."""
    from ray.train import ScalingConfig

    resources = ray.cluster_resources()
    gpus, cpus = int(resources.get("GPU", 0)), resources.get("CPU", 0)
    workers = workers or max(count for count in range(1, max(gpus, 1) + 1) if batch_size % count == 0)
    if gpus and workers > gpus:
        raise QuintainError(f"--workers {workers} needs a GPU each, and Ray has {gpus}. Ask for fewer.")
    if not cluster.is_private() and not gpus and workers > cpus:
        raise QuintainError(f"--workers {workers} needs a CPU each, and Ray has {cpus:g}. Ask for fewer.")
    say(f"Training on {counted(workers, 'GPU worker' if gpus else 'CPU worker')}.")
    if gpus:
        return ScalingConfig(num_workers=workers, use_gpu=True)
    # A cluster's other CPUs may be busy or on other nodes; those of a private Ray are there to be used.
    share = (cpus // workers or 100 * cpus // workers / 100) if cluster.is_private() else 1
    return ScalingConfig(num_workers=workers, resources_per_worker={"CPU": share})


def _trainer_classes() -> tuple[Any, Any]:
    """For a private Ray: a trainer that needs no dashboard, and a backend that opens no port."""
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer

    class LoopbackConfig(TorchConfig):
        # torch's usual rendezvous listens on every interface, so the ranks meet through a file instead.
        backend_cls = Backend

    class PrivateTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # This one asks the dashboard whether to free a dead driver's resources. Ours die with it.
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]

    return PrivateTrainer, LoopbackConfig


def launch(job: Job, workers: int | None, address: str | None) -> None:
    ray = cluster.connect(address)
    from ray.train.torch import TorchConfig, TorchTrainer

    private = cluster.is_private()
    trainer_class, backend = _trainer_classes() if private else (TorchTrainer, TorchConfig)
    on_main_thread, interrupt = (
        threading.current_thread() is threading.main_thread(),
        signal.getsignal(signal.SIGINT),
    )
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trainer_class(
            _on_worker,
            train_loop_config={
                "job": job,
                "rendezvous": os.path.join(scratch, "rendezvous") if private else None,
            },
            torch_config=backend(),
            scaling_config=_scaling(ray, workers, job.settings.batch_size),
            # Under a name that it has seen, Ray Train would resume by itself.
            run_config=ray.train.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch if private else f"{job.folder}/ray",
                logging_config=ray.train.LoggingConfig(log_level="CRITICAL"),
            ),
        )
        try:
            trainer.fit()
        except SystemExit:  # how Ray Train answers Ctrl-C
            raise KeyboardInterrupt from None
        except ray.train.TrainingFailedError as error:
            for failure in getattr(error, "worker_failures", {}).values():
                if isinstance(failure, QuintainError):
                    raise QuintainError(str(failure)) from None
            raise QuintainError(
                f"Training stopped: {cause(error)}. The same command carries on from the last checkpoint."
            ) from error
        finally:
            if on_main_thread:
                signal.signal(signal.SIGINT, interrupt)
