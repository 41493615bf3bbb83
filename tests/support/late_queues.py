"""Queues that fall behind, so that work which does not wait for another's gives a wrong result."""

import collections

import torch

from fused_optim._runtime import links


class _Mark:
    def __init__(self, queue, position):
        self.queue, self.position = queue, position

    def synchronize(self):
        self.queue.run_until(self.position)


class LazyQueue(links.Queue):
    """On the CPU: does nothing until somebody waits for it."""

    def __init__(self):
        self.waiting, self.done = collections.deque(), 0

    def run(self, work, *after):
        self.waiting.append((work, after))
        return _Mark(self, self.done + len(self.waiting))

    def run_until(self, position):
        while self.done < position:
            work, after = self.waiting[0]
            super().run(work, *after)
            self.waiting.popleft()
            self.done += 1
            del work  # it may hold a sum, which waits for this queue as it goes


class SlowQueue(links.Queue):
    """On a GPU: idles before each piece of work."""

    def __init__(self, queue):
        self.queue, self.keep = queue, queue.keep

    def run(self, work, *after):
        self.queue.run(lambda: torch.cuda._sleep(300_000), *after)
        return self.queue.run(work)


def delay(monkeypatch, *names):
    """Of each link that is made from now on, the queues of those names fall behind."""
    make = links.Link.__init__

    def make_late(link, device):
        make(link, device)
        for name in names:
            late = LazyQueue() if device.type == "cpu" else SlowQueue(getattr(link, name))
            setattr(link, name, late)

    monkeypatch.setattr(links.Link, "__init__", make_late)
