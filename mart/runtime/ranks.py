"""Where this process stands among the ranks that torchrun or SLURM started."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mart.errors import UserError, first_few, warn

# Tasks of one srun start together, but importing from a shared disk can hold one up for minutes.
_SECONDS_UNDER_SRUN = 900
# A batch script has the tasks' variables too, whether or not it ever starts them.
_SECONDS_WITHOUT_SRUN = 30
# A request for GPUs, as SLURM's versions spell it: `gres/gpu=1`, `gres:gpu:a100:2` or `gpu`.
_GPU_REQUEST = re.compile(r"(?:gres[/:])?gpu(?::.+?)??(?:[:=](?P<count>\d+))?")


@dataclass(kw_only=True)
class Ranks:
    """This process's place in a job, in the terms of `torch.distributed`.

    Attributes:
        meeting_point: The `init_method` at which the ranks find one another.
        seconds_to_meet: How long they wait there. Only SLURM's tasks have it, since no launcher
            watches those.
    """

    rank: int = 0
    local_rank: int = 0
    per_node: int = 1
    world_size: int = 1
    meeting_point: str = "env://"
    seconds_to_meet: float | None = None

    @property
    def are_slurm_tasks(self) -> bool:
        return self.seconds_to_meet is not None

    def export(self) -> None:
        """Set torchrun's variables, which Lightning reads."""
        os.environ.update(
            RANK=str(self.rank),
            LOCAL_RANK=str(self.local_rank),
            GROUP_RANK=str(self.rank // self.per_node),
            LOCAL_WORLD_SIZE=str(self.per_node),
            WORLD_SIZE=str(self.world_size),
        )


def launched_ranks(trainer: Mapping[Any, Any]) -> Ranks | None:
    """Give this process's place if torchrun or SLURM started it as one of several, or else None.

    Args:
        trainer: The config's `trainer` group.
    """
    env = os.environ
    if int(env.get("WORLD_SIZE", 1)) > 1 and {"RANK", "LOCAL_RANK"} <= env.keys():
        world_size, nodes = int(env["WORLD_SIZE"]), int(trainer["num_nodes"])
        return Ranks(
            rank=int(env["RANK"]),
            local_rank=int(env["LOCAL_RANK"]),
            per_node=int(env.get("LOCAL_WORLD_SIZE", world_size // nodes)),
            world_size=world_size,
        )
    return _slurm_ranks(trainer)


def _slurm_ranks(trainer: Mapping[Any, Any]) -> Ranks | None:
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if tasks == 1 or interactive or "SLURM_PROCID" not in env or trainer["strategy"] != "ddp":
        return None
    nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", trainer["num_nodes"])))
    if tasks % nodes:
        raise UserError(f"SLURM gives {tasks} tasks on {nodes} nodes. Set --ntasks-per-node.")
    hosts = env.get("SLURM_STEP_NODELIST", env.get("SLURM_NODELIST", "127.0.0.1"))
    port = env.get("MASTER_PORT", 15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000)
    return Ranks(
        rank=int(env["SLURM_PROCID"]),
        local_rank=int(env["SLURM_LOCALID"]),
        per_node=tasks // nodes,
        world_size=tasks,
        meeting_point=f"tcp://{env.get('MASTER_ADDR', first_host(hosts))}:{port}",
        seconds_to_meet=_SECONDS_UNDER_SRUN if _is_job_step() else _SECONDS_WITHOUT_SRUN,
    )


def _is_job_step() -> bool:
    """Whether `srun` started this process."""
    return bool({"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"} & os.environ.keys())


def failure_to_meet(ranks: Ranks, cause: str) -> UserError:
    if _is_job_step():
        fix = "Look for an error of another task, or set MASTER_ADDR and MASTER_PORT."
    else:
        fix = (
            "sbatch runs its script once: put srun before the command. On one node you can also "
            "ask for --ntasks=1, and mart starts the ranks itself."
        )
    return UserError(
        f"SLURM's {ranks.world_size} tasks did not meet at {ranks.meeting_point} ({cause}). {fix}"
    )


def has_gpus_to_itself(ranks: Ranks, visible: int) -> bool:
    """Whether SLURM shows each task only its own GPUs, as `--gpus-per-task=1` does."""
    if not ranks.are_slurm_tasks or not visible:
        return False
    if visible <= _gpus_per_task():
        return True
    # That comes first, since some versions of SLURM count the task's GPUs here, not the node's.
    tasks = _tasks_by_node().get(int(os.environ.get("SLURM_NODEID", 0)), ranks.per_node)
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or tasks)
    return visible == 1 and gpus >= tasks


def require_even_spread(ranks: Ranks) -> None:
    """Lightning needs as many tasks on each node, unless each counts as a node with one GPU."""
    counts = list(_tasks_by_node().values())
    if ranks.are_slurm_tasks and len(set(counts)) > 1:
        raise UserError(
            f"SLURM spreads the tasks unevenly over the nodes ({first_few(counts)}). Set "
            "--ntasks-per-node, or give each task its own GPU with --gpus-per-task=1."
        )


def _tasks_by_node() -> dict[int, int]:
    """Give each node's number with its count of tasks. `4,1(x2)` stands for 4, 1 and 1."""
    spread = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    counts = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", spread):
        counts += [int(count)] * int(repeats or 1)
    return dict(enumerate(counts))


def _gpus_per_task() -> int:
    """Give the GPUs that the job asks for each task, or 0 if it doesn't say."""
    if os.environ.get("SLURM_NTASKS_PER_GPU") == "1":
        return 1
    gpus = os.environ.get("SLURM_GPUS_PER_TASK")
    if gpus:  # `1`, or `a100:1`
        requests = [f"gpu:{each}" for each in gpus.split(",")]
    else:  # all kinds of resources, as in `cpu=8,gres/gpu=1`
        requests = os.environ.get("SLURM_TRES_PER_TASK", "").split(",")
    matches = map(_GPU_REQUEST.fullmatch, requests)
    return sum(int(match["count"] or 1) for match in matches if match)


def require_agreement(trainer: Mapping[str, Any], ranks: Ranks, overridden: Sequence[str]) -> None:
    """Check `trainer.devices` and `trainer.num_nodes` against the ranks that the launcher started.

    The launcher's count always holds. Another one is refused if it is among the `overridden` keys
    of the command line, and gets a warning if it comes from a config.
    """
    devices = trainer["devices"]
    counts = {
        "devices": len(devices) if isinstance(devices, list) else devices,
        "num_nodes": trainer["num_nodes"],
    }
    nodes = ranks.world_size // ranks.per_node
    for name, started in (("devices", ranks.per_node), ("num_nodes", nodes)):
        if counts[name] in (started, "auto", -1):
            continue
        conflict = (
            f"trainer.{name}={trainer[name]}, but the launcher started {ranks.per_node} "
            f"task(s) on each of {nodes} node(s), and each task takes one device."
        )
        if f"trainer.{name}" in overridden:
            raise UserError(
                f"{conflict} Set trainer.{name}={started}, or change the launcher's count "
                "(--ntasks-per-node and --nodes for SLURM)."
            )
        if (name, counts[name]) != ("num_nodes", 1):  # which every trainer has by default
            warn(f"{conflict} The launcher's count is used.")


def first_host(hosts: str) -> str:
    """Give the first of a SLURM node list: `gpu[03-05,9],cpu1` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
