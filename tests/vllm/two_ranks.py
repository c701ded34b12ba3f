"""Runs the checkpoint in a folder on two gloo ranks, over the loopback interface, and saves their results."""

import multiprocessing.connection
import sys

import torch

from tests.vllm import engine


def run(folder, rank):
    options = {"rank": rank, "store": f"{folder}/store", "tensor_parallel_size": 2}
    stock = engine.Engine(folder, flag=False, compilation=engine.EAGER, **options)
    ours = engine.Engine(folder, **options)
    results = stock.log_probabilities(), ours.log_probabilities(), dict(ours.calls)
    torch.save(results, f"{folder}/rank{rank}.pt")


if __name__ == "__main__":
    engine.configure(sys.argv[1])  # imports the model once for both
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(sys.argv[1], rank), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    while any(each.is_alive() for each in ranks) and not any(each.exitcode for each in ranks):
        multiprocessing.connection.wait([each.sentinel for each in ranks if each.is_alive()])
    sys.exit(any(each.exitcode for each in ranks))
