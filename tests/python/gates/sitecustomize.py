"""Lets a test steer real trainers, by making files in the folder that GATES names.

hold          a trainer that starts waits, before it connects, until the file is gone
refuse-R      replica R raises at each start
spoil-NAME    a trainer raises at each start on the worker whose GATED_HOST is NAME
raise-R-K-I   rank K of incarnation I of replica R raises in its loop
poison-N      microbatch N has a loss that is not finite
pause-S       once S steps are committed, trainers wait until the file is gone
save          the last save makes the file `saving-R-I`, and waits until this one is gone
exception     SIGALRM raises in the main thread of a process that started while the file was there
"""

import importlib.abc
import importlib.machinery
import math
import os
import signal
import sys
import time
from pathlib import Path


def _path(name):
    return Path(os.environ["GATES"], name)


def _exists(name):
    return _path(name).exists()


def _steer(trainer_class):
    start, forward, save = trainer_class.__init__, trainer_class._forward, trainer_class.save

    def gated_start(self, settings, seat, report):
        while _exists("hold"):
            time.sleep(0.01)
        if _exists(f"refuse-{seat.replica}") or _exists(f"spoil-{os.environ.get('GATED_HOST')}"):
            raise OSError(f"refused start {seat.incarnation}")
        start(self, settings, seat, report)

    def gated_forward(self, number):
        seat = self._seat
        while _exists(f"pause-{self._member.optimizer_steps}"):
            time.sleep(0.01)
        if _exists(f"raise-{seat.replica}-{seat.rank}-{seat.incarnation}"):
            raise ZeroDivisionError("told to fail")
        loss, tokens = forward(self, number)
        return loss * math.nan if _exists(f"poison-{number}") else loss, tokens

    def gated_save(self):
        if _exists("save"):
            _path(f"saving-{self._seat.replica}-{self._seat.incarnation}").touch()
        while _exists("save"):
            time.sleep(0.01)
        save(self)

    trainer_class.__init__, trainer_class._forward = gated_start, gated_forward
    trainer_class.save = gated_save


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _steer(module.Trainer)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "danaus.train.trainer":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


def _raise(*_):
    raise ZeroDivisionError("told to fail")


sys.meta_path.insert(0, _Finder())
if _exists("exception"):
    signal.signal(signal.SIGALRM, _raise)
