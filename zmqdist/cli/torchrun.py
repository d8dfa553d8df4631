"""The options and variables of torchrun, so that `zmqdist run` takes its one-machine commands."""

import argparse
import os

from zmqdist.launcher.output import STREAMS, Route, Routes

_STREAMS_BY_NUMBER = {"0": (), "1": STREAMS[:1], "2": STREAMS[1:], "3": STREAMS}
_WITHOUT_EFFECT = (
    *("rdzv-backend", "rdzv-endpoint", "rdzv-conf", "local-addr"),
    *("monitor-interval", "start-method"),
)


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("torchrun's options, which may also be written with _")

    def add(name: str, metavar: str | None, help: str, *short: str, default: str = "") -> None:
        flags = [*short, *dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])]
        if metavar:
            group.add_argument(*flags, metavar=metavar, help=help, default=default)
        else:
            group.add_argument(*flags, action="store_true", help=help)

    add("standalone", None, "has no effect, since every job is on one machine")
    add("nnodes", "N", "must be 1", default="1")
    add("node-rank", "N", "must be 0", default="0")
    add("master-addr", "HOST", "the ranks' MASTER_ADDR")
    add("master-port", "PORT", "the ranks' MASTER_PORT (default: a free one)")
    add("no-python", None, "run any executable, and not a Python script")
    add("max-restarts", "N", "start all ranks again after a failure, up to N times", default="0")
    add("log-dir", "FOLDER", "also write each rank's output to files in FOLDER")
    add(
        "tee",
        "STREAMS",
        "log and show 1 (stdout), 2 (stderr) or 3 (both); or 0:1,1:3 by rank",
        "-t",
    )
    add("redirects", "STREAMS", "the same, but do not show them", "-r")
    add("local-ranks-filter", "RANKS", "show the output of these ranks only, such as 0,2")
    add("rdzv-id", "ID", "the ranks' TORCHELASTIC_RUN_ID")
    add("role", "NAME", "the ranks' ROLE_NAME", default="default")
    for name in _WITHOUT_EFFECT:
        add(name, "VALUE", argparse.SUPPRESS)


class Settings:
    """What those options mean for a job of `size` ranks."""

    def __init__(self, options: argparse.Namespace, size: int) -> None:
        nodes = [_count(each, "--nnodes") for each in options.nnodes.split(":")]
        if set(nodes) != {1} or _count(options.node_rank, "--node-rank"):
            raise ValueError(
                "zmqdist run starts ranks on this machine only; for several nodes, give the same "
                "command line to torchrun"
            )
        if options.master_port and _count(options.master_port, "--master-port") > 65535:
            raise ValueError(f"--master-port must be at most 65535, not {options.master_port}")
        self.max_restarts = _count(options.max_restarts, "--max-restarts")
        self._options, self._size = options, size
        self._run_id = options.rdzv_id.strip() or os.urandom(4).hex()
        self._teed = self._streams_by_rank(options.tee, "--tee")
        self._redirected = self._streams_by_rank(options.redirects, "--redirects")
        listed = options.local_ranks_filter.strip()
        self._shown = [self._rank(r, "--local-ranks-filter") for r in listed.split(",") if listed]
        self.log_folder = self._make_log_folder()

    def variables(self, attempt: int) -> dict[str, str]:
        port = self._options.master_port.strip()
        given = {
            "MASTER_ADDR": self._options.master_addr.strip(),
            "MASTER_PORT": port if port and int(port) else "",
        }
        return {name: value for name, value in given.items() if value} | {
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": self._options.role,
            "ROLE_WORLD_SIZE": str(self._size),
            "TORCHELASTIC_RUN_ID": self._run_id,
            "TORCHELASTIC_RESTART_COUNT": str(attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(self.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }

    def routes(self, attempt: int) -> Routes:
        """The files are laid out as torchrun's: attempt_N/RANK/stdout.log."""
        routes = {}
        logs_everything = not (self._teed or self._redirected)
        for rank in range(self._size):
            for stream in STREAMS:
                key, log_file = (rank, stream), None
                if self.log_folder and (logs_everything or key in self._teed | self._redirected):
                    log_file = f"{self.log_folder}/attempt_{attempt}/{rank}/{stream}.log"
                    os.makedirs(os.path.dirname(log_file), exist_ok=True)
                is_hidden = key in self._redirected - self._teed
                routes[key] = Route(not is_hidden and rank in (self._shown or [rank]), log_file)
        return routes

    def _make_log_folder(self) -> str | None:
        """Each run gets a new one, so that no earlier log is overwritten."""
        parent = os.path.expanduser(self._options.log_dir.strip())
        if not (parent or self._teed or self._redirected):
            return None
        import tempfile

        try:
            if parent:
                os.makedirs(parent, exist_ok=True)
            prefix = f"{self._run_id.replace('/', '-')}_"
            return os.path.abspath(tempfile.mkdtemp(prefix=prefix, dir=parent or None))
        except OSError as error:
            raise ValueError(f"cannot write logs in {parent!r}: {error.strerror}") from None

    def _streams_by_rank(self, text: str, option: str) -> set[tuple[int, str]]:
        chosen = set()
        for part in filter(None, text.replace(" ", "").split(",")):
            rank, _, number = part.rpartition(":")
            if number not in _STREAMS_BY_NUMBER:
                raise ValueError(f"{option} must be 0, 1, 2 or 3, or a list such as 0:1,1:3")
            ranks = [self._rank(rank, option)] if rank else range(self._size)
            chosen |= {(each, stream) for each in ranks for stream in _STREAMS_BY_NUMBER[number]}
        return chosen

    def _rank(self, text: str, option: str) -> int:
        if (rank := _count(text, option)) >= self._size:
            raise ValueError(f"{option} names rank {rank}, but there are {self._size} ranks")
        return rank


def _count(text: str, option: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{option} must be a whole number from 0 up, not {text!r}")
    return int(text)
