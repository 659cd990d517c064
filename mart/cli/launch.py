"""Run a job in this process, or start and watch one process for each rank.

Lightning's own launcher would run the command line again in each, and with it a whole sweep.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mart.assembly.job import Job
from mart.cli.messages import one_word_on_a_full_disk, user_message
from mart.errors import HANDLED_SIGNALS, Interrupted, RankFailed, UserError, require_int
from mart.runtime.memory import keep_freed_memory
from mart.runtime.ranks import Ranks, launched_ranks
from mart.runtime.streams import forgiving_output
from mart.storage.configs import stored_hardening

_STOPPED = (130, 143)  # the exit codes after Ctrl-C and SIGTERM


def launch(job: Job) -> float | None:
    """Give the job's optimized metric."""
    trainer = job.config["trainer"]
    nodes = require_int("trainer.num_nodes", trainer["num_nodes"], minimum=1)
    ranks = launched_ranks(trainer)
    if ranks is not None:  # torchrun or SLURM has started the processes
        return _run(job, ranks)
    per_node = _devices_per_node(trainer)
    if per_node * nodes == 1:
        return _run(job, Ranks())
    with tempfile.TemporaryDirectory(prefix="mart-") as scratch:
        return _supervise(job, per_node, nodes, Path(scratch))


def tune_process() -> None:
    """Choose settings of the whole process, which a library must leave alone. Call before torch."""
    # Intel's matrix library otherwise rounds differently on different numbers of threads.
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
    # OpenMP's idle threads otherwise spin, and so take the cores from the thread that they wait
    # for as soon as the machine has other work: another program, a rank or a loader's process.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        # Waking a thread can take longer than a small operator. So those of GNU's OpenMP still
        # spin between two operators, for a hundredth of their usual time.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    keep_freed_memory(True)  # the feature maps, for the next step


@one_word_on_a_full_disk()
def _run(job: Job, ranks: Ranks) -> float | None:
    tune_process()  # again, since a rank or a sweep's job may have a process of its own
    if ranks.world_size > 1:
        ranks.export()  # before Lightning is imported
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")
    from mart.assembly.runner import run

    return run(job, ranks)


def _devices_per_node(trainer: Mapping[str, Any]) -> int:
    devices = trainer["devices"]
    if devices not in ("auto", -1):
        count = len(devices) if isinstance(devices, list) else devices
        return require_int("trainer.devices", count, minimum=1)
    import torch

    return max(torch.cuda.device_count(), 1) if trainer["accelerator"] in ("gpu", "cuda") else 1


def _supervise(job: Job, per_node: int, nodes: int, scratch: Path) -> float | None:
    """Start this node's ranks, pass signals on to them, and end them all if one fails.

    The ranks answer through files in `scratch`: `value` has the optimized metric, and `mistake`
    the message of a user's mistake.
    """
    node, meeting_point = 0, (scratch / "store").as_uri()
    if nodes > 1:
        if not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
            raise UserError(
                f"trainer.num_nodes={nodes} needs torchrun, srun, or MASTER_ADDR, MASTER_PORT and "
                "NODE_RANK set on each node."
            )
        node, meeting_point = int(os.environ["NODE_RANK"]), "env://"
    processes: list[subprocess.Popen[bytes]] = []
    stops: list[int] = []

    def forward(number: int, _frame: object) -> None:
        if number in HANDLED_SIGNALS[:2]:
            stops.append(number)
        for process in processes:
            process.send_signal(number)

    earlier: dict[int, Any] = {}
    try:
        for local_rank in range(per_node):
            ranks = Ranks(
                rank=node * per_node + local_rank,
                local_rank=local_rank,
                per_node=per_node,
                world_size=nodes * per_node,
                meeting_point=meeting_point,
            )
            processes.append(_start(job, ranks, scratch))
        earlier = {number: signal.signal(number, forward) for number in HANDLED_SIGNALS}
        while True:
            codes = [process.poll() for process in processes]
            # After a stop signal, the ranks that are still there may be saving.
            has_failed = not stops and any(code not in (None, 0, *_STOPPED) for code in codes)
            if None not in codes or has_failed or (scratch / "mistake").exists():
                break
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.communicate()
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if (scratch / "mistake").exists():
        raise UserError((scratch / "mistake").read_text(encoding="utf-8"))
    if any(codes):
        stops += [code - 128 for code in codes if code in _STOPPED]
        if stops:
            raise Interrupted(stops[0])
        ended = [(code, node * per_node + at) for at, code in enumerate(codes) if code]
        raise _failure(*min(ended), Path(job.run_folder))  # a signal first: it fells the others
    return json.loads((scratch / "value").read_text())


def _failure(code: int, rank: int, folder: Path) -> RankFailed:
    what = f"Rank {rank} failed with exit code {code}, and any error of its own is above."
    if code < 0:
        what = f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)})."
    if code == -9:
        what += (
            " The system does that when memory runs out: if nobody killed it, ask for more "
            "memory, or lower trainer.devices, datamodule.ims_per_batch or datamodule.num_workers."
        )
    saved = (folder / "checkpoints" / "last.ckpt").is_file() or stored_hardening(folder)
    advice = f"Go on with resume={folder}" if saved else "Nothing was saved yet, so start again."
    return RankFailed(
        f"{what} The other ranks were stopped. {advice}", 128 - code if code < 0 else 1
    )


def _start(job: Job, ranks: Ranks, scratch: Path) -> "subprocess.Popen[bytes]":
    order = scratch / f"rank{ranks.rank}.json"
    order.write_text(json.dumps({"job": asdict(job), "ranks": asdict(ranks)}))
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }
    command = [sys.executable, "-m", "mart.cli.launch", str(order)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)


@forgiving_output()
def _serve(order_path: Path) -> None:
    """Be one rank of a supervised job."""

    def die_with_the_supervisor() -> None:
        os.read(0, 1)  # returns when its end of the pipe closes, however it ended
        os._exit(1)

    watchdog = threading.Thread(target=die_with_the_supervisor, daemon=True)
    watchdog.start()
    order, scratch = json.loads(order_path.read_text()), order_path.parent
    try:
        value = _run(Job(**order["job"]), Ranks(**order["ranks"]))
    except Interrupted as stop:
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        message = user_message(error)
        if message is None:
            # If another rank's death is the cause, the supervisor ends this one and says so.
            watchdog.join(timeout=2)
            raise
        order_path.write_text(message, encoding="utf-8")
        order_path.replace(scratch / "mistake")
        # Leaving would make the other ranks print errors of their own.
        watchdog.join()
    else:
        if order["ranks"]["local_rank"] == 0:
            (scratch / "value").write_text(json.dumps(value))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
