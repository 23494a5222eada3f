"""Runs a function on two ranks, without importing the server again for each."""

import multiprocessing

import torch

TIMEOUT_SECONDS = 300


def _serve(connection, rank):
    # Threads do not survive a fork, and two ranks fill a small machine anyway.
    torch.set_num_threads(1)
    function, arguments = connection.recv()
    connection.send(function(rank, *arguments))


class Ranks:
    """Make it before this process has joined a group: the ranks are forked here, and then wait."""

    def __init__(self):
        context = multiprocessing.get_context("fork")
        self._connections = []
        self._processes = []
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank), daemon=True)
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)

    def run(self, function, *arguments):
        """Each rank's result of `function(rank, *arguments)`. The ranks then exit."""
        for connection in self._connections:
            connection.send((function, arguments))
        results = []
        for connection in self._connections:
            assert connection.poll(TIMEOUT_SECONDS), "a rank hung"
            # After a failure this raises EOFError, and the rank's traceback is on stderr.
            results.append(connection.recv())
        for process in self._processes:
            process.join(TIMEOUT_SECONDS)
            assert process.exitcode == 0
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
