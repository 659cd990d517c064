"""`python -m mart`. Nothing here imports torch, so that help and config errors come at once."""

import signal
import sys
from collections.abc import Sequence

from mart.cli.application import run_application
from mart.cli.launch import tune_process
from mart.cli.messages import user_message
from mart.errors import HANDLED_SIGNALS, Interrupted, RankFailed
from mart.runtime.streams import forgiving_output


@forgiving_output()
def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and give its exit code."""
    tune_process()  # first, since counting devices or a Hydra plugin may load torch
    for number in HANDLED_SIGNALS[2:]:
        signal.signal(number, signal.SIG_IGN)  # there is nothing to save yet
    try:
        run_application(list(sys.argv[1:] if arguments is None else arguments))
    except (Interrupted, KeyboardInterrupt) as stop:
        print("mart: stopped. Add resume=<run folder> to go on.", file=sys.stderr)
        return stop.exit_code if isinstance(stop, Interrupted) else 128 + signal.SIGINT
    except RankFailed as failure:
        print(f"mart: {failure}", file=sys.stderr)
        return failure.exit_code
    except Exception as error:
        if (message := user_message(error)) is None:
            raise
        print(f"mart: {message}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
