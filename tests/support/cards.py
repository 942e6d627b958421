"""Runs the code on model cards as it is printed, in processes that cannot import steadytune."""

import json
import re
import sys
from pathlib import Path

from tests.support.commands import shell

# Each card gets a process of its own, forked once the libraries are imported.
_RUNNER = """
import json, multiprocessing, os, sys, traceback
sys.modules["steadytune"] = None
import torch, peft, transformers.modeling_utils

def run(job):
    os.chdir(job["folder"])
    names, total, count = {}, 0.0, 0
    try:
        exec(job["code"], names)
        for ids, labels in job["examples"]:
            with torch.no_grad():
                logits = names["model"](input_ids=torch.tensor([ids])).logits[0, :-1].float()
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum").item()
            count += sum(label != -100 for label in labels[1:])
    except Exception:
        return traceback.format_exc()
    return total / count

with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    losses = pool.map(run, json.load(open("jobs.json")), chunksize=1)
json.dump(losses, open("losses.json", "w"))
"""


def card_code(folder):
    return re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]


def losses_by_cards(work, jobs, before=""):
    """For each folder and examples: the loss of the model that the folder's card loads, or the error's traceback."""
    described = [
        {
            "folder": str(folder),
            "code": card_code(folder),
            "examples": [[each.input_ids.tolist(), each.labels.tolist()] for each in examples],
        }
        for folder, examples in jobs
    ]
    (work / "jobs.json").write_text(json.dumps(described))
    shell(sys.executable, "-c", before + _RUNNER, cwd=work)
    return json.loads((work / "losses.json").read_text())
