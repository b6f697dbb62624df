"""Functions for worker processes, in a module that is quick to import."""

import os


def thirds_fail(number):
    if number % 3 == 0:
        raise StopIteration
    return number


def dies_on_two(number):
    return os._exit(3) if number == 2 else number
