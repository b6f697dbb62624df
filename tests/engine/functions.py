"""Functions for stages, where worker processes can import them."""

import os
import signal
import time

import numpy as np


class Picky(Exception):
    def __init__(self, *, number):
        super().__init__(f"I dislike {number}")


def double(number):
    return 2 * number


def double_unevenly(number):
    time.sleep(0.004 * (number % 3))
    return 2 * number


def fail_at_three(number):
    if number == 3:
        raise Picky(number=number)
    return number


def die_at_three(number):
    if number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def own_pid(_):
    time.sleep(0.002)
    return os.getpid()


def picture(number):
    return np.full((256, 256, 3), number, np.uint8)


def invert(frame):
    return 255 - frame


def is_odd(number):
    return number % 2


def repeat(number):
    yield from [number] * number


def unpicklable(_):
    return lambda: None


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def settled(read):
    """Return what `read` gives once it has stopped changing."""
    while True:
        before = read()
        time.sleep(0.3)
        if read() == before:
            return before
