"""Evaluates stored models on a named dataset, and writes the results to a directory."""

import dataclasses
import logging
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import attacks
import defenselab
from defenselab import protocols
from defenselab.config import EvalConfig
from defenselab.data.split import Split
from defenselab.defenses.preprocessor import find_vote
from defenselab.evaluation import sampling, suite
from defenselab.evaluation.audit import record_exclusions, run_evaluation
from defenselab.evaluation.runner import AttackRunner, compile_model
from defenselab.evaluation.state import EvaluationState
from defenselab.models.loading import LoadedModel
from defenselab.report import page, text
from defenselab.report.report import Report
from defenselab.storage import files
from defenselab.storage.cache import ResultCache
from defenselab.storage.hashes import hash_model, hash_value
from defenselab.storage.output_directory import OutputDirectory
from prefilter.errors import InputError

_logger = logging.getLogger(__name__)


def get_default_output_dir(entries: Sequence[tuple[str, Any]], command: str = "eval") -> Path:
    """Each config has its own directory, so that a quick evaluation never replaces a long audit."""
    paths = [Path(model).expanduser() for model, _ in entries]
    configs = [_clear_output_options(config) for _, config in entries]
    if len(paths) == 1 and (paths[0] / "model.keras").exists():
        return paths[0] / command / ("" if configs == [type(configs[0])()] else hash_value(configs)[:8])
    name = "+".join(dict.fromkeys(map(_get_model_stem, paths)))[:120]
    return Path("reports", name, hash_value([configs, [str(path.resolve()) for path in paths]])[:8])


def _clear_output_options(config: Any) -> Any:
    defaults = {"data_dir": None, "save_adversarial": False}
    return dataclasses.replace(config, **{name: value for name, value in defaults.items() if hasattr(config, name)})


def _get_model_stem(model: str | Path) -> str:
    return Path(str(model).replace(":", "-").replace(".py-", "-")).resolve().stem


def evaluate_models(entries: Sequence[tuple[str, EvalConfig]], output_dir: Path) -> Iterator[Report]:
    """Yields a report for each model and config. For several, also writes their comparison."""
    if len(entries) == 1:
        yield evaluate_model(*entries[0], output_dir)
        return
    renderers = {"report.html": page.render_comparison, "table.csv": text.format_csv, "table.tex": text.format_latex}
    names, reports = [f"{number}-{_get_model_stem(model)}" for number, (model, _) in enumerate(entries, 1)], []
    with files.lock_directory(output_dir):
        output = OutputDirectory(output_dir)
        output.check_writable(renderers)
        for (model, config), name in zip(entries, names, strict=True):
            reports.append(evaluate_model(model, config, output.create_comparison_entry(name)))
            yield reports[-1]
        for name, render in renderers.items():
            with output.write_file(name) as path:
                files.write_text(path, render(reports))
        output.remove_stale([*names, *renderers])


def evaluate_model(model: str, config: EvalConfig, output_dir: Path) -> Report:
    """Writes report.json and report.html. After an interruption, the same call resumes."""
    if config.attacker == "unaware" and config.save_adversarial:
        raise InputError("`save_adversarial` needs an aware attacker.")
    loaded, source, (data, available_count, excluded_count) = sampling.load_model_and_sample(model, config)
    threat, data_hash = _resolve_threat(loaded, config, data), data.compute_hash()
    identity = (hash_model(loaded.model), data_hash, config, threat, defenselab.__version__, suite.VERSION)
    _logger.info(
        "Evaluating %s on %d of the %d test images of %s", loaded.name, len(data), available_count, source.dataset
    )
    file_names = ["adversarial.npz"] * config.save_adversarial + ["report.json", "report.html"]
    with files.lock_directory(output_dir):
        output, compiled = OutputDirectory(output_dir), compile_model(loaded.model, data, config.batch_size)
        output.check_writable(file_names)
        runner = AttackRunner(compiled, data, config.seed, ResultCache(output_dir, identity), progress=True)
        options = config.effort, config.attacks, config.extra_attacks, config.attacker == "aware"
        report, state = run_evaluation(runner, threat, *options, sorted(set(config.eps))[:-1], config.save_adversarial)
        report.model["name"] = loaded.name
        record_exclusions(report, excluded_count)
        report.settings |= sampling.describe_evaluation(config, source, data_hash, available_count)
        report.settings["attacker"] = config.attacker
        report.adversarial_source = output_dir / "adversarial.npz" if config.save_adversarial else None
        for name in file_names:
            with output.write_file(name) as path:
                _write_examples(state, path) if name == "adversarial.npz" else report.save(path)
        output.remove_stale(file_names)
    return report


def _resolve_threat(loaded: LoadedModel, config: EvalConfig, data: Split) -> attacks.Threat:
    """The default is the threat of training, or that of a multiplicative attack that is named alone."""
    vote = find_vote(loaded.model)
    trained_norm = "l1" if vote else (loaded.config and loaded.config.norm) or "linf"
    norms = {
        {"mult_linf": "ratio_linf", "mult_l2": "ratio_l2"}.get(name, trained_norm) for name in config.attacks or ()
    }
    norm, eps = config.norm or (norms.pop() if len(norms) == 1 else trained_norm), max(config.eps, default=None)
    if eps is None and norm == trained_norm:
        eps = vote.dither.max_radius / 4 if vote else loaded.config.eps if loaded.config else None
    return protocols.create_threat(norm, eps, data.shape)


def _write_examples(state: EvaluationState, path: Path) -> None:
    """Images stay float32, because rounding to 8 bits can undo an example, and are written as a stream."""
    metadata: dict = state.get_example_metadata()
    np.savez(path, **metadata)
    with zipfile.ZipFile(path, "a") as archive, archive.open("x.npy", "w", force_zip64=True) as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(metadata["ids"]), *state.data.shape)}
        np.lib.format.write_array_header_1_0(stream, header)
        for _, images in state.iterate_examples():
            stream.write(images.astype("<f4").tobytes())
