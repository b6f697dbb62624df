import gc
import threading
import weakref

from streamflow.forks import ForkSafeLock, ProcessBound
from tests.forks.children import in_child, needs_fork

pytestmark = needs_fork


class Part:
    pass


class Owner(ProcessBound):
    def __init__(self):
        self.part = Part()


class Renewing(Owner):
    def after_fork(self):
        self.part = Part()


def test_only_the_child_finds_an_owner_inherited():
    owner = Owner()
    assert in_child(lambda: (owner.inherited, Owner().inherited)) == (True, False)
    assert not owner.inherited


def test_a_child_never_frees_what_it_replaces_and_the_parent_still_does():
    owner = Renewing()
    part = weakref.ref(owner.part)
    assert in_child(lambda: part() is not None and owner.part is not part())
    owner = None
    assert part() is None


def test_a_child_frees_neither_garbage_nor_the_locals_of_other_threads():
    local, parts, stored, done = threading.local(), [], threading.Event(), threading.Event()

    def store():
        local.owner = Owner()
        parts.append(weakref.ref(local.owner.part))
        stored.set()
        done.wait(60)

    def survivors():
        gc.collect()
        return [part() is not None for part in parts]

    thread = threading.Thread(target=store)
    thread.start()
    stored.wait(60)
    gc.disable()
    try:
        garbage = Owner()
        garbage.cycle = garbage
        parts.append(weakref.ref(garbage.part))
        del garbage
        assert in_child(survivors) == [True, True]
    finally:
        gc.enable()
        done.set()
        thread.join()


def test_a_lock_that_another_thread_holds_is_free_in_the_child():
    lock, held, done = ForkSafeLock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait(60)

    def take():
        with lock:
            return "taken"

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait(60)
    try:
        assert in_child(take) == "taken"
    finally:
        done.set()
        thread.join()
