"""Real Gloo groups whose worker processes stay alive from test to test."""

import functools
import gc
import inspect
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist

TIMEOUT_S = 280
_GRACE_S = 3
_groups = {}
_PRELOADED = ["torch._dynamo", "tests.support.jobs", "tests.support.parity", __name__]


class Group:
    """Worker processes that form one process group and run what they are sent.

    Forking from a server saves each worker seconds of imports, but gives them all one hash seed,
    which would hide a reliance on it. So rank 1 of 2 is spawned, unless `start` names another way.
    """

    def __init__(self, size, backend="gloo", start=None):
        multiprocessing.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._workers = [], []
        for rank in range(size):
            spawns = (rank, size) == (1, 2) or torch.cuda.is_available()
            context = multiprocessing.get_context(start or ("spawn" if spawns else "forkserver"))
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, backend, self._folder.name, dict(os.environ))
            self._workers.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._workers[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, function, *args, grace_s=_GRACE_S, **kwargs):
        """Return each rank's ("ok", value), ("raised", traceback), or "died" or "hung"."""
        message = cloudpickle.dumps((function, args, kwargs))
        for pipe in self._pipes:
            # A rank that has died shows as that below.
            with suppress(BrokenPipeError):
                pipe.send_bytes(message)
        outcomes, deadline = {}, time.monotonic() + TIMEOUT_S
        while waiting := [pipe for pipe in self._pipes if pipe not in outcomes]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for pipe in ready:
                try:
                    outcomes[pipe] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    outcomes[pipe] = ("died", None)
                if outcomes[pipe][0] != "ok":
                    deadline = min(deadline, time.monotonic() + grace_s)
        return [outcomes.get(pipe, ("hung", None)) for pipe in self._pipes]

    def send_signal(self, number):
        for worker in self._workers:
            if worker.is_alive():
                os.kill(worker.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.join()
        self._folder.cleanup()


def run(size, function, *args, backend="gloo", pool=None, **kwargs):
    """Return `function`'s result on each of `size` ranks. A failure replaces the ranks.

    Tests that change their process for good name a `pool` of ranks that no others use.
    """
    if (key := (size, backend, pool)) not in _groups:
        _groups[key] = Group(size, backend, pool and "forkserver")
    group = _groups[key]
    group.send_signal(signal.SIGCONT)
    outcomes = group.outcomes(function, *args, **kwargs)
    # Every Gloo group wakes a thread a hundred times a second, so idle ranks took half a core.
    group.send_signal(signal.SIGSTOP)
    if any(state != "ok" for state, _ in outcomes):
        reports = [
            f"rank {r} {state}\n{text}" for r, (state, text) in enumerate(outcomes) if state != "ok"
        ]
        reports.append(f"exit codes: {[worker.exitcode for worker in group._workers]}")
        _groups.pop(key).close()
        raise AssertionError("\n".join(reports))
    return [value for _, value in outcomes]


def on_ranks(*sizes):
    """Run a test's body on every rank of a group of each size. It takes `rank` first.

    With no sizes, the test must be parametrized with a `world_size` in another way.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(world_size, **kwargs):
            run(world_size, lambda: body(dist.get_rank(), **kwargs))

        first, *rest = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="world_size"), *rest])
        return pytest.mark.parametrize("world_size", sizes)(test) if sizes else test

    return decorate


@contextmanager
def own_context(shared_mib):
    """Yield the wrapper's options that make new peers, which may share so much memory."""
    with mock.patch.dict(os.environ, SHARDWISE_SHARED_MIB=str(shared_mib)):
        yield {"process_group": dist.new_group(timeout=timedelta(seconds=TIMEOUT_S))}


@contextmanager
def unshared():
    """Yield the wrapper's options for ranks that share no memory, as on several hosts."""
    with mock.patch.dict(os.environ, SHARDWISE_SHARED_MIB="0"):
        yield {"process_group": _second_group()} if dist.is_initialized() else {}


@functools.cache
def _second_group():
    return dist.new_group(timeout=timedelta(seconds=TIMEOUT_S))


def close_groups():
    while _groups:
        _groups.popitem()[1].close()


def _serve(pipe, rank, size, backend, folder, environment):
    # A forked worker starts with the environment that its server had.
    os.environ.clear()
    os.environ |= environment
    # A full collection would otherwise walk, and so copy, all that the imports made.
    gc.freeze()
    torch.set_num_threads(1)
    warnings.simplefilter("error", RuntimeWarning)
    if backend == "nccl":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if size > torch.cuda.device_count():
            # NCCL lets two ranks share a GPU only if they seem to be on different hosts.
            os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, rank=rank, world_size=size)
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = cloudpickle.loads(message)
            torch.manual_seed(0)
            reply = cloudpickle.dumps(("ok", function(*args, **kwargs)))
        except BaseException:
            reply = cloudpickle.dumps(("raised", traceback.format_exc()))
        pipe.send_bytes(reply)
