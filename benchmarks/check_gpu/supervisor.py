"""Running the rows on ranks that serve one after another, so that torch is imported only a few times."""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from subprocess import STDOUT

from benchmarks.check_gpu.rows import KILLED, Outcome, Row
from benchmarks.harness import python
from lightning_app.processes.ranks import Ranks, describe_exit

START_SECONDS = 120  # For the imports, from a cold disk.


class Pool:
    """The ranks of one launch."""

    def __init__(self, size: int, kind: str, folder: Path) -> None:
        self.ranks, self.pipes = Ranks(size), list[Connection]()
        self.ranks.environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        self.log = self.ranks.folder / "log"
        with self.log.open("ab") as log:
            for rank in range(size):
                ours, theirs = Pipe()
                command = python("benchmarks.check_gpu.rank", kind, folder, theirs.fileno())
                self.ranks.start(command, [rank], stdout=log, stderr=STDOUT, pass_fds=[theirs.fileno()])
                theirs.close()
                self.pipes.append(ours)

    def run(self, row: Row, resumes: bool, seconds: float, deadline: float) -> Outcome:
        self.log.write_bytes(b"")
        for pipe in self.pipes:
            with suppress(ConnectionError):  # A rank's death is reported in place of its answer.
                pipe.send((row, resumes))
        return self.outcome(seconds, deadline)

    def outcome(self, seconds: float, deadline: float) -> Outcome:
        """Rank 0's, once all have answered, or else the first failure. One that has a ``log`` spoils the pool."""
        seconds = min(seconds, deadline - time.monotonic())
        end, answers = time.monotonic() + seconds, dict[int, Outcome]()
        while waiting := {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in answers}:
            ready = wait(list(waiting), max(end - time.monotonic(), 0))
            if not ready:
                for rank in waiting.values():  # Each prints its stack.
                    self.ranks.children[rank].send_signal(signal.SIGUSR2)
                    time.sleep(0.2)
                return self._failed(f"no answer in {seconds:.0f} s")
            for pipe in ready:
                try:
                    answers[waiting[pipe]] = pipe.recv()
                except (EOFError, ConnectionError):
                    return self._failed(describe_exit(waiting[pipe], self.ranks.children[waiting[pipe]].wait()))
            if raised := next((answer for answer in answers.values() if answer.log), None):
                return self._failed(raised.remark, raised.log)
        return answers[0]

    def _failed(self, remark: str, traceback: str = "") -> Outcome:
        printed = self.log.read_text(errors="replace")[-12000:]
        return Outcome("FAILED", remark, log=f"{printed}\n{traceback}")


def run_rows(rows: Sequence[Row], kind: str, folder: Path, row_seconds: float, deadline: float) -> dict[Row, Outcome]:
    """``kind`` names the device, and ``deadline`` is a value of ``time.monotonic``."""
    pools: dict[int, Pool] = {}
    outcomes: dict[Row, Outcome] = {}
    cannot_start: set[int] = set()

    def attempt(row: Row, resumes: bool = False) -> Outcome:
        if time.monotonic() >= deadline:
            return Outcome("FAILED", "not run, since the time was up")
        if row.ranks in cannot_start:
            return Outcome("FAILED", "not run, since the ranks do not start")
        if row.ranks not in pools:
            pools[row.ranks] = Pool(row.ranks, kind, folder)
            if (start := pools[row.ranks].outcome(START_SECONDS, deadline)).log:
                cannot_start.add(row.ranks)
                return start
        outcome = pools[row.ranks].run(row, resumes, row_seconds, deadline)
        if outcome.log:
            pools.pop(row.ranks).ranks.end()
        return outcome

    def suspicion(row: Row) -> float:
        """A fault that hangs all rows of one strategy or job would use up the time, so rows like those go last."""
        shares = []
        for column, value in enumerate(row):
            alike = [bool(outcome.log) for other, outcome in outcomes.items() if other[column] == value]
            shares.append(sum(alike) / max(len(alike), 1))
        return sum(shares)

    try:
        while pending := [row for row in rows if row not in outcomes]:
            row = min(pending, key=suspicion)
            outcome = attempt(row)
            if row.is_killed and (folder / KILLED).exists():
                outcome = attempt(row, resumes=True)
            outcomes[row] = outcome
            print(f"{row}: {outcome.status} {outcome.remark}", file=sys.stderr, flush=True)
    finally:
        for pool in pools.values():
            pool.ranks.end()
    return {row: outcomes[row] for row in rows}
