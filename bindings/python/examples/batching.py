"""Several sequences decode as asyncio tasks, and each step serves all of them in one batch.

    understage synth deepseek model.gguf
    python batching.py model.gguf

The arithmetic is a stand-in: a checksum of a token's rows and experts picks the next token. So a
sequence's tokens show that it got its own bytes, whatever batch it was in.
"""

from __future__ import annotations

import argparse
import asyncio
import zlib
from dataclasses import dataclass

import numpy as np

import understage

TOP_K = 2


@dataclass
class Step:
    tokens: list[int]
    next_token: asyncio.Future[int]


async def forward(engine: understage.Engine, sequences: list[list[int]]) -> list[int]:
    """The next token of each sequence. The loop runs other tasks while the disk works."""
    table = engine.checkpoint.tables[0]
    rows = await engine.submit_gather(
        [tokens[-1:] for tokens in sequences],
        history=[tokens[-1 - table.history : -1] for tokens in sequences],
        dtype="raw",
    )
    states = [zlib.crc32(own) for own in np.from_dlpack(rows)]
    for bank in engine.checkpoint.expert_banks:
        routed = [[(state + rank) % bank.experts for rank in range(TOP_K)] for state in states]
        outputs = {}
        async with engine.waves(bank.layer, routed, in_landing_order=True) as waves:
            async for lease in waves:
                for expert in lease.ids:
                    outputs[expert] = zlib.crc32(np.from_dlpack(lease.planes(expert)["down"]))
        states = [state + sum(map(outputs.__getitem__, ids)) for state, ids in zip(states, routed)]
    return [state % table.vocab_size for state in states]


async def run_batches(engine: understage.Engine, waiting: asyncio.Queue[Step]) -> None:
    while True:
        batch = [await waiting.get()]
        while not waiting.empty():
            batch.append(waiting.get_nowait())
        print(f"a batch of {len(batch)}")
        try:
            results = await forward(engine, [step.tokens for step in batch])
        except understage.Error as error:
            for step in batch:
                if not step.next_token.cancelled():
                    step.next_token.set_exception(error)
            continue
        for step, token in zip(batch, results):
            if not step.next_token.cancelled():
                step.next_token.set_result(token)


async def generate(waiting: asyncio.Queue[Step], tokens: list[int], count: int) -> list[int]:
    for _ in range(count):
        step = Step(tokens, asyncio.get_running_loop().create_future())
        waiting.put_nowait(step)
        tokens = [*tokens, await step.next_token]
    return tokens


async def main(checkpoint: str) -> None:
    with understage.open(checkpoint, memory="64MiB") as engine:
        waiting: asyncio.Queue[Step] = asyncio.Queue()
        batches = asyncio.create_task(run_batches(engine, waiting))
        short, long, endless = (
            asyncio.create_task(generate(waiting, prompt, count))
            for prompt, count in (([0, 671], 2), ([0, 4787, 13769], 6), ([295], 10**9))
        )
        print("short:", await short)
        # Its client has gone away, so it leaves the batches.
        endless.cancel()
        print("long:", await long)
        batches.cancel()
        await asyncio.gather(endless, batches, return_exceptions=True)
        print("long, alone:", end=" ")
        tokens = [0, 4787, 13769]
        for _ in range(6):
            tokens += await forward(engine, [tokens])
        print(tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a model with a table and experts")
    asyncio.run(main(parser.parse_args().checkpoint))
