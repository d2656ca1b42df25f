"""Runs the training loop on each rank under Ray Train, and starts it again when a worker is lost."""

import os
import signal
import tempfile
import threading
import uuid
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from quintain.engine.executors import cluster, shared_storage
from quintain.errors import QuintainError, cause
from quintain.progress import say
from quintain.training.execution.loop import Job, run_rank
from quintain.training.execution.placement import choose_scaling
from quintain.training.runs.folder import RunFolder
from quintain.training.runs.options import WorkerOptions

# The restarts allowed in a row without a new checkpoint.
_MOST_RESTARTS = 3


def _on_worker(config: dict[str, Any]) -> None:
    import ray.train.torch

    shared_storage.require_visible(config["signs"])
    if config["on_gpu"] and not torch.cuda.is_available():
        raise QuintainError(
            "Ray gave a worker a GPU, but torch finds none there. Check its driver and its build of torch."
        )
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    device = ray.train.torch.get_device() if config["on_gpu"] else torch.device("cpu")
    if config["on_gpu"]:
        torch.cuda.set_device(device)
    if config["rendezvous"] and world_size > 1:
        backend = "nccl" if config["on_gpu"] else "gloo"
        dist.init_process_group(backend, f"file://{config['rendezvous']}", rank=rank, world_size=world_size)
    run_rank(config["job"], rank, world_size, device)


def _trainer_classes(private: bool) -> tuple[Any, Any]:
    """Returns a trainer that works without a dashboard, and a backend that opens no port if Ray is `private`."""
    from ray._private.worker import get_dashboard_url
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer

    class LoopbackConfig(TorchConfig):
        # torch's usual rendezvous listens on every interface, so the ranks meet through a file instead.
        backend_cls = Backend

    class PlainTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # This callback polls the dashboard to free a dead driver's resources. The job's end frees them anyway.
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]

    return TorchTrainer if get_dashboard_url() else PlainTrainer, LoopbackConfig if private else TorchConfig


def launch(job: Job, options: WorkerOptions) -> None:
    ray, folder = cluster.connect(options.address), RunFolder(job.folder)
    reached, restarts = folder.checkpoints()[-1:], 0
    while True:
        scaling = choose_scaling(ray, options, job.settings.batch_size)
        try:
            return _fit(ray, job, scaling)
        except ray.train.TrainingFailedError as error:
            failures = list(getattr(error, "worker_failures", {}).values())
            if mistakes := [each for each in failures if isinstance(each, QuintainError)]:
                raise QuintainError(str(mistakes[0])) from None
            reason = cause(failures[0] if failures else error)
            before, reached = reached, folder.checkpoints()[-1:]
            if (restarts := restarts + 1 if reached == before else 1) > _MOST_RESTARTS:
                raise QuintainError(
                    f"Training failed {restarts} times without a new checkpoint: {reason}. Fix that, and the same "
                    "command carries on."
                ) from error
            say(f"A worker failed ({reason[:200]}). Starting again after step {max(reached, default=0):,}.")
            options = replace(options, device="gpu" if scaling.use_gpu else "cpu", workers=scaling.num_workers)


def _fit(ray: Any, job: Job, scaling: Any) -> None:
    private = cluster.is_private()
    trainer_class, backend = _trainer_classes(private)
    interrupt = signal.getsignal(signal.SIGINT)
    tables = [source["table"] for source in job.settings.sources]
    with tempfile.TemporaryDirectory() as scratch, shared_storage.probes([job.folder], tables) as signs:
        rendezvous = os.path.join(scratch, "rendezvous") if private else None
        trainer = trainer_class(
            _on_worker,
            train_loop_config={"job": job, "on_gpu": scaling.use_gpu, "rendezvous": rendezvous, "signs": signs},
            torch_config=backend(),
            scaling_config=scaling,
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
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, interrupt)
