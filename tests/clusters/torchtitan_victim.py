"""The TorchTitan example, in which replica 1 is killed, and which cannot end until it is back."""

import os
import signal
import sys

import torchtitan_train

KILLED_AT, CYCLE = 3, 4


def steer(trainer):
    manager, goes_on = trainer.ft_manager.manager, trainer.should_continue_training
    seat = [os.environ[name] for name in ("DANAUS_REPLICA", "DANAUS_INCARNATION", "RANK")]
    training = trainer.config.training

    def should_continue_training():
        if seat == ["1", "1", "1"] and trainer.step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        if trainer.step > CYCLE and trainer.step % CYCLE == 0 and manager.num_participants() == 2:
            training.steps = min(training.steps, trainer.step + CYCLE)
        return goes_on()

    trainer.should_continue_training = should_continue_training


torchtitan_train.main(sys.argv[1:], steer)
