"""Runs the checkpoints in a folder on two gloo ranks, over the loopback interface, and saves the results."""

import multiprocessing.connection
import sys

import torch

from tests.vllm import engine


def run(folder, rank):
    options = {"rank": rank, "store": f"{folder}/store", "tensor_parallel_size": 2}
    stock = engine.Engine(folder, flag=False, compilation=engine.EAGER, **options)
    ours = engine.Engine(folder, **options)
    results = [stock.log_probabilities(), ours.log_probabilities(), dict(ours.calls)]
    packed = engine.Engine(f"{folder}/packed", compilation=engine.EAGER, **options)
    results += [packed.log_probabilities(), dict(packed.calls)]
    torch.save(results, f"{folder}/rank{rank}.pt")


if __name__ == "__main__":
    engine.configure(sys.argv[1])  # imports the model once for both
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(sys.argv[1], rank), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    waiting = {each.sentinel: each for each in ranks}
    while waiting:
        ended = waiting.pop(multiprocessing.connection.wait(waiting)[0])
        ended.join()
        if ended.exitcode:  # the other would wait for it, and as a daemon ends with us
            sys.exit(1)
