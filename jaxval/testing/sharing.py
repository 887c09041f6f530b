"""What the xdist workers of one session leave for each other."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxval.core.result import Result
from jaxval.runner.locks import lock
from jaxval.runner.plan import Plan


class Sharing(NamedTuple):
    """The files of one feed."""

    folder: Path
    name: str

    def results(self, batch: Plan, compute: Callable[[], list[Result]]) -> list[Result]:
        """The first worker that asks for a batch computes it. The others wait, and read it."""
        path = self._path(*(case.id for case in batch.cases()))
        with path.with_suffix(".lock").open("w") as file:
            lock(file, wait=True)
            if not path.exists():
                draft = path.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps([result.to_json() for result in compute()]))
                draft.replace(path)
        return [Result.from_json(each) for each in json.loads(path.read_text())]

    def claim(self, subject: str, claimant: str) -> str:
        """The first claimant of `subject`, among all the workers."""
        with self._path(subject).open("a+", encoding="utf-8") as file:
            lock(file, wait=True)
            file.write(f"{claimant}\n")
            file.seek(0)
            return file.readline().rstrip("\n")

    def _path(self, *words: str) -> Path:
        self.folder.mkdir(exist_ok=True)
        return self.folder / hashlib.sha256("\n".join([self.name, *words]).encode()).hexdigest()
