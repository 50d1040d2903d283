"""An argument parser whose errors read like all other errors."""

import argparse
from typing import NoReturn

from conf.errors import UserError
from conf.messages import shown


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{shown(message)}\nSee `{self.prog} --help`.")
