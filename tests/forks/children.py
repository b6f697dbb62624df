"""Run a function in a forked child, and get its result or its error back."""

import gc
import os
import pickle
import signal
import traceback
import warnings

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system doesn't fork")
LIMIT_S = 40


class Child:
    def __init__(self, function, *arguments):
        reading, writing = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, which is the point
            self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(LIMIT_S)
                with open(writing, "wb") as pipe:
                    pickle.dump(_outcome(function, arguments), pipe)
            finally:
                os._exit(0)
        os.close(writing)
        self._reading = reading

    def result(self):
        with open(self._reading, "rb") as pipe:
            sent = pipe.read()
        status = os.waitpid(self.pid, 0)[1]
        assert status == 0, "the child hung" if status == signal.SIGALRM else f"the child ended with status {status}"
        value, error = pickle.loads(sent)
        if error is not None:
            raise error
        return value


def in_child(function, *arguments):
    return Child(function, *arguments).result()


def _outcome(function, arguments):
    try:
        value = function(*arguments)
        gc.collect()  # freeing what the parent owns is one way to hang
        return value, None
    except BaseException as error:
        error.add_note(f"In the child:\n{traceback.format_exc()}")
        return None, error
