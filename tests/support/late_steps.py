"""Hidden steps that fall behind, so that a use which does not wait gives a wrong result."""

import threading

from fused_optim import _C
from fused_optim._step import hidden


class Gate:
    """Holds each block's update back until somebody waits for it, or for a later one.

    `updated` counts the blocks whose weights have been written, and `caught_up` those whose state
    has been written later. The share of the state that is put off stays as it is.
    """

    def __init__(self, monkeypatch):
        self.updated = self.caught_up = 0
        self._asked, self._changed = set(), threading.Condition()
        self.fails_at, wait = None, hidden._Progress.wait

        def held(update, counter):
            def run(plan, at):
                with self._changed:
                    self._changed.wait_for(lambda: not all(each.is_set() for each in self._asked))
                if self.updated + self.caught_up == self.fails_at:
                    raise MemoryError("planted")
                update(plan, at)
                vars(self)[counter] += 1

            return run

        def asking_wait(progress, event):
            self.ask(event)
            wait(progress, event)

        for name in ("update_block", "update_weights", "update_state"):
            counter = "caught_up" if name == "update_state" else "updated"
            monkeypatch.setattr(_C.Step, name, held(getattr(_C.Step, name), counter))
        monkeypatch.setattr(hidden.Pace, "note", lambda *_: None)
        monkeypatch.setattr(hidden._Progress, "wait", asking_wait)

    def ask(self, event):
        with self._changed:
            self._asked.add(event)
            self._changed.notify_all()

    def open(self):
        self.ask(threading.Event())
        hidden._worker().submit(int).result()
