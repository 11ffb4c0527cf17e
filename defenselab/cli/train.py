"""Train a classifier behind a filter, adversarially. The same command resumes a run."""

from pathlib import Path

import defenselab
from defenselab.cli.flags import Flags
from defenselab.config import PreprocessingConfig, TrainConfig
from defenselab.options import Option
from defenselab.registries import ARCHITECTURES, DEFENSES, OBJECTIVES


def define_flags(flags: Flags) -> None:
    flags.add_config(TrainConfig, required=["dataset"], model=ARCHITECTURES, adv=OBJECTIVES)
    flags.add(Option("distribute", bool, False, "Shard each batch over this machine's GPUs. TF_CONFIG needs no flag."))
    flags.add(Option("run_dir", str, None, "Default: runs/DATASET-[MODEL-]DEFENSE-ADV."))
    flags.add_config(PreprocessingConfig)
    flags.add_defense(None, "Default: bilateral, but a run or a filtered model keeps its own.")


def run_command(flags: Flags) -> int:
    from defenselab.adaptive.scoring import format_summary
    from defenselab.training.validation import find_best_epoch

    options = flags.read_config(TrainConfig) | flags.read_config(PreprocessingConfig)
    options |= {"defense": flags.read_defense()} if flags["defense"] else flags.read_defense_options(["bilateral"])[0]
    # Without the flag, an existing model may keep its own filter.
    defense_name = (flags["defense"] or ["bilateral" if flags["model"] in (None, *ARCHITECTURES) else ""])[0]
    adv = flags["adv"] or DEFENSES[defense_name or "none"].default_objective
    names = (Path(flags["dataset"]).resolve().stem, Path(flags["model"] or "").stem, defense_name, adv)
    run_dir = flags["run_dir"] or f"runs/{'-'.join(filter(None, names))}"
    result = defenselab.train(**options, run_dir=run_dir, distribute=flags["distribute"])
    if result.cross_validation:
        print(format_summary(result.cross_validation))
    if result.model is not None:
        saved = f"epoch {find_best_epoch(result.history)['epoch']}" if result.history else "the filter and its model"
        command = "certify or eval" if defense_name == "ordered_dither" or adv == "gaussian" else "eval"
        print(f"Saved {saved} in {run_dir}. To measure its robustness, run {command} with --model={run_dir}")
    return 0
