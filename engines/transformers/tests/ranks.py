"""What each rank does in test_distributed.py."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import understage

table, model_folder, results = map(Path, sys.argv[1:])
tokens = np.random.default_rng(0).integers(0, 500, 200)
dist.init_process_group("gloo")


def bytes_for(gather):
    # Unmerged, so that the bytes follow the number of rows.
    engine = understage.open(table, config={"io": {"max_row_read": 512}})
    rows = gather(engine, tokens, history=[1, 2], dtype="bf16")
    return torch.from_dlpack(rows).view(torch.int16), engine.stats().bytes_read


def run(group):
    model = understage.transformers.load(model_folder, slots=2, group=group)
    output = model.generate(
        torch.tensor(tokens[None, :40]),
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits), understage.transformers.engine_of(model).stats()


rows, shared_bytes = bytes_for(understage.distributed.gather)
all_rows, all_bytes = bytes_for(understage.Engine.gather)
logits, shared_stats = run(dist.group.WORLD)
all_logits, all_stats = run(None)
report = {
    "same_rows": torch.equal(rows, all_rows),
    "same_logits": torch.equal(logits, all_logits),
    "row_share": shared_bytes / all_bytes,
    "expert_share": shared_stats.expert_requests / all_stats.expert_requests,
    "heads": list(understage.distributed.share(5)),
}
(results / f"{dist.get_rank()}.json").write_text(json.dumps(report))
dist.destroy_process_group()
