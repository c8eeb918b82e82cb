"""The manual's `sh` and `python` blocks run, its links lead somewhere, and its reference is fresh."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import yaml

from tests.support import models
from tests.support.command import ROOT

PAGES = [ROOT / "README.md", ROOT / "sample_models/README.md", *sorted(ROOT.glob("docs/*.md"))]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def create_clone(tmp_path):
    """Fill `tmp_path` as a clone is, and return an environment in which `synergy` runs."""
    for directory in ("configs", "sample_models"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("pretrained"))
    launcher = tmp_path / "bin/synergy"
    launcher.parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m synergy_cli "$@"\n')
    launcher.chmod(0o755)
    path = os.pathsep.join([str(launcher.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    return ENVIRONMENT | {"PATH": path}


def run_command(command, directory, environment):
    completed = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert completed.returncode == 0, f"{command[-1]}\n{completed.stderr}"


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path):
    environment, blocks = create_clone(tmp_path), BLOCK.findall(page.read_text())
    scripts = [["bash", "-euo", "pipefail", "-c", text] for kind, text in blocks if kind == "sh"]
    if python := "".join(text for kind, text in blocks if kind == "python"):
        scripts.append([sys.executable, "-c", python])
    for script in scripts:
        if " jq " not in script[-1] or shutil.which("jq"):
            run_command(script, tmp_path, environment)


def test_links_lead_to_files_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!http)([^)#]+)", page.read_text()) for page in PAGES}
    assert [(page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links[ROOT / "README.md"])


def test_the_spec_reference_is_fresh():
    generated = subprocess.run(
        [sys.executable, ROOT / "docs/spec.py"], env=ENVIRONMENT, capture_output=True, check=True
    )
    assert generated.stdout == (ROOT / "docs/spec.md").read_bytes(), "Run `make docs`."


@pytest.mark.parametrize(("weight_factor", "expected_code"), [(1, 0), (-1, 1)], ids=["same", "retrained"])
def test_the_github_recipe_compares_external_weights(tmp_path, weight_factor, expected_code):
    """Its steps, in a repository whose base branch has the same model.onnx."""
    page, environment = (ROOT / "docs/ci.md").read_text(), create_clone(tmp_path)
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    commands = [step.get("run", "") for step in workflow["jobs"]["interactions"]["steps"]]
    commands = [command for command in commands if "pip install" not in command]
    environment |= {f"GIT_{who}_{key}": "test" for who in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    environment |= {"GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": "summary.md"}

    def export_model(factor):
        first, (weights, bias) = models.draw_layers([3, 8, 1])
        (tmp_path / "model.onnx.data").unlink(missing_ok=True)
        model = models.build_network([first, (factor * weights, bias)])
        onnx.save(
            model,
            tmp_path / "model.onnx",
            save_as_external_data=True,
            location="model.onnx.data",
            size_threshold=0,
        )
        return (tmp_path / "model.onnx").read_bytes()

    base_graph = export_model(1)
    commit_base = (
        "git init -q && git add model.onnx* && "
        "git update-ref refs/remotes/origin/main $(git commit-tree -m base $(git write-tree))"
    )
    run_command(["bash", "-euc", commit_base], tmp_path, environment)
    assert export_model(weight_factor) == base_graph
    (tmp_path / "gate.yaml").write_text("inputs: [[1, 2, 3]]\nbaseline: zeros\nchecks: [{max_abs: 99}]")
    completed = subprocess.run(
        ["bash", "-euc", "\n".join(commands)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert completed.returncode == expected_code and "--max-change" in completed.stderr, completed.stderr
    assert "passed" in (tmp_path / "summary.md").read_text()
