"""The path that each family of the tests takes. As a script, it prints that as the manual's table.

python -m tests.support.family_table
"""

import tempfile

from steadytune import Config
from steadytune.distributed.world import World
from steadytune.model.checks.forward import check_packing, choose_forward_mode
from steadytune.report.console import quiet_libraries
from tests.support.families import FAMILIES, stock_model, write_family

LONGEST = 140
FLAGS = Config(model_name_or_path="model", data_path="rows.jsonl", output_dir="out")


def checked_mode(model):
    return choose_forward_mode(model, FLAGS, check_packing(model, FLAGS, LONGEST, World()), World())


def main():
    families = {}
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder, quiet_libraries():
            mode = checked_mode(stock_model(write_family(folder, family), family))
        cells = ["yes" if on else "no" for on in (mode.packed, mode.share, mode.chunked)]
        families.setdefault((*cells, ", ".join(sorted(mode.fused, key=str.lower)) or "none"), []).append(family)
    print("| Families | Packed | Shared prefixes | Chunked loss | Fused |\n|---|---|---|---|---|")
    for cells, names in families.items():
        print("|", " | ".join([", ".join(f"`{name}`" for name in names), *cells]), "|")


if __name__ == "__main__":
    main()
