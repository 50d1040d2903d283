"""Notices that a run's folder was moved or deleted under its job."""

import os
import secrets
from pathlib import Path

from conf.errors import UserError


class HeldFolder:
    """Holds the folder by an open descriptor, which stays valid if the folder is renamed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def is_in_place(self) -> bool:
        return self._is_at(self.path)

    def check(self) -> None:
        if not self.is_in_place():
            raise UserError(f"run.dir {self.path} was moved or deleted\nLeave it where it is.")

    def follow(self) -> Path:
        """The folder's current path, or a new folder if it was deleted.

        The old name is not reused, as another job may have taken it.
        """
        if self.is_in_place():
            return self.path
        path = Path(f"/proc/self/fd/{self._descriptor}").resolve()
        if not self._is_at(path):
            path = self.path.with_name(f"{self.path.name}.rescued_{secrets.token_hex(2)}")
            path.mkdir(parents=True)
        self.close()
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        return path

    def close(self) -> None:
        os.close(self._descriptor)

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), path.stat())
        except OSError:
            return False
