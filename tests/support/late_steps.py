"""Hidden steps that fall behind, so that a use which does not wait gives a wrong result."""

import threading

from fused_optim import _C
from fused_optim._step import hidden


class Gate:
    """Holds each block's update back until somebody waits for it, or for a later one."""

    def __init__(self, monkeypatch):
        self.updated, self._asked, self._changed = 0, set(), threading.Condition()
        self.fails_at = None
        update, wait = _C.Step.update_block, hidden._Progress.wait

        def held_update(plan, at):
            with self._changed:
                self._changed.wait_for(lambda: not all(event.is_set() for event in self._asked))
            if self.updated == self.fails_at:
                raise MemoryError("planted")
            update(plan, at)
            self.updated += 1

        def asking_wait(progress, event):
            self.ask(event)
            wait(progress, event)

        monkeypatch.setattr(_C.Step, "update_block", held_update)
        monkeypatch.setattr(hidden._Progress, "wait", asking_wait)

    def ask(self, event):
        with self._changed:
            self._asked.add(event)
            self._changed.notify_all()

    def open(self):
        self.ask(threading.Event())
        hidden._worker().submit(int).result()
