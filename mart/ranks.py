"""Where this process stands among the ranks that torchrun or SLURM started."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mart.errors import UserError


@dataclass(kw_only=True)
class Ranks:
    rank: int = 0
    local_rank: int = 0
    per_node: int = 1
    world_size: int = 1
    meeting_point: str = "env://"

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
    """Give None unless a launcher started this process as one of several."""
    env = os.environ
    if int(env.get("WORLD_SIZE", 1)) > 1 and {"RANK", "LOCAL_RANK"} <= env.keys():
        world_size, nodes = int(env["WORLD_SIZE"]), int(trainer["num_nodes"])
        return Ranks(
            rank=int(env["RANK"]),
            local_rank=int(env["LOCAL_RANK"]),
            per_node=int(env.get("LOCAL_WORLD_SIZE", world_size // nodes)),
            world_size=world_size,
        )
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
    )


def first_host(hosts: str) -> str:
    """The first of a SLURM node list: `gpu[03-05,9],cpu1` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
