"""Adds a release's files to stored/, with that release's code. Later code must never write them again.

git worktree add ../release COMMIT
cd ../release && PYTHONPATH=. python PATH/TO/tests/release/write.py
"""

import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import jobs
import public
import torch

import lightning_app
from lightning_app.cli import COMMANDS

RELEASE = Path(lightning_app.__file__).parents[1]
# Checkpoints and configs name the classes of these packages by the modules that define them.
NAMED_BY_MODULE = ("tasks", "data", "models", "callbacks", "schedules")
# Public, although no package's __all__ has them: the docs, the notebooks or the configs use them.
OTHERS = (
    "lightning_app.data.digits:read_digits",
    "lightning_app.schedules:WarmupCosine",
    "lightning_app.strategies.ddp:DDPStrategy",
)


def train(names):
    for job in names:
        _, layout, steps = jobs.JOBS[job]
        with jobs.stopped_after(steps):
            jobs.command(f"fit --config {job}.yaml --name {job} {layout}", status=143)


def resume(names):
    for job in names:
        jobs.command(f"fit --config {jobs.run_folder(job)}/config.yaml --ckpt_path {jobs.last(job)}")


def in_their_layouts(function, names):
    parallel = [job for job in names if "devices 2" in jobs.JOBS[job][1]]
    function([job for job in names if job not in parallel])
    lightning_app.launch(partial(function, parallel), 2)


def write_language_inputs():
    from tests.text.tiny import prose, write_model

    write_model("tiny", hidden_size=4, intermediate_size=8, num_hidden_layers=1)
    for folder in (Path(), jobs.STORED):
        (folder / "play.txt").write_text(prose(150), encoding="utf-8")


def write_runs(names):
    for job in names:
        Path(f"{job}.yaml").write_text(jobs.JOBS[job][0])
    if "lora" in names:
        write_language_inputs()
    in_their_layouts(train, names)
    for name in filter(os.path.exists, jobs.FOLDERS):
        ignore = shutil.ignore_patterns("events.*", "*.lock")
        shutil.copytree(name, jobs.STORED / name, ignore=ignore, dirs_exist_ok=True)
    results = {job: {"weights": jobs.weights(job)} for job in names}
    for job in names:
        if job != "lora":
            jobs.command(f"predict --ckpt_path {jobs.last(job)}")
            results[job]["predictions"] = jobs.predictions(job)
        jobs.command(f"test --ckpt_path {jobs.last(job)}")
        results[job]["test"] = jobs.metrics(job)
    if "blood_pressure_2" in names:
        jobs.command(f"export --ckpt_path {jobs.last('blood_pressure_2')} --output {jobs.STORED}/pressure.safetensors")
    in_their_layouts(resume, names)
    for job, result in results.items():
        result["resumed"] = jobs.weights(job)
        result["metric_names"] = sorted(jobs.metrics(job))
        result["files"] = sorted(path.name for path in jobs.run_folder(job).glob("[!e.]*"))
        write_by_line(jobs.STORED / f"{job}.json", result)


def public_names():
    found = pkgutil.walk_packages(lightning_app.__path__, "lightning_app.")
    packages = ["lightning_app", *(each.name for each in found if each.ispkg)]
    names = [f"{package}:{name}" for package in packages for name in getattr(import_module(package), "__all__", [])]
    return [*names, *OTHERS]


def documented_members(path):
    """Our methods and properties of a class that the docs or the notebooks use."""
    pages = [RELEASE / "README.md", *RELEASE.glob("docs/*.md"), *RELEASE.glob("notebooks/*.ipynb")]
    used = set(re.findall(r"\.([a-z]\w*)", "\n".join(page.read_text() for page in pages)))
    target = pkgutil.resolve_name(path)
    ours = [base for base in getattr(target, "__mro__", []) if base.__module__.startswith("lightning_app")]
    members = {name: member for base in ours for name, member in vars(base).items()}
    used -= {"items", "load"}  # The pages mean dict.items and torch.load.
    names = (name for name, member in members.items() if inspect.isroutine(member) or isinstance(member, property))
    return [f"{path}.{name}" for name in sorted(used.intersection(names))]


def write_public():
    names = public_names()
    paths = [*names, *(member for name in names for member in documented_members(name))]
    write_by_line(jobs.STORED / "names.json", {path: public.signature_of(path) for path in paths})
    by_module = (name for name in names if name.partition(":")[0].split(".")[-1] in NAMED_BY_MODULE)
    write_by_line(jobs.STORED / "modules.json", {name: pkgutil.resolve_name(name).__module__ for name in by_module})
    write_by_line(jobs.STORED / "options.json", {command: public.options_of(command) for command in ("", *COMMANDS)})


def write_by_line(path, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=RELEASE, text=True).strip()
    missing = [job for job in jobs.RELEASES.get(commit, ()) if not (jobs.STORED / f"{job}.json").exists()]
    if not missing or jobs.STORED.is_relative_to(RELEASE):
        raise SystemExit(f"{RELEASE} is no release whose files are missing. Put that release's source on PYTHONPATH.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_runs(missing)
        if not (jobs.STORED / "names.json").exists():
            write_public()
