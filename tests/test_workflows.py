"""The workflows in .github/, as far as they run without GitHub."""

import os
import re
import shutil
from pathlib import Path

import pytest

from benchlock.builds import steps
from benchlock.recipes.catalog import catalog
from support import BENCHLOCK, ROOT, run

GITHUB = ROOT / ".github"


def test_actionlint_and_shellcheck_are_clean():
    programs = steps.installed("actionlint") / "bin"
    path = {"PATH": f"{programs}:{os.environ['PATH']}"}
    [example] = re.findall(r"(?ms)^```yaml\n(.*?)^```", (ROOT / "docs/ci.md").read_text())
    Path("example.yml").write_text(example)
    run(*GITHUB.glob("workflows/*.yml"), "example.yml", program=[programs / "actionlint"], env=path)
    run(*GITHUB.glob("*.sh"), program=[programs / "shellcheck"])


def test_every_image_is_pushed():
    [listed] = re.findall(r"image: \[(.*)]", (GITHUB / "workflows/images.yml").read_text())
    assert listed.split(", ") == list(catalog().images)


@pytest.mark.slow
def test_a_pull_request_passes_only_if_all_under_results_is_trusted():
    shutil.copytree(ROOT / "results", "results", ignore=shutil.ignore_patterns("runs"))
    check = ["bash", GITHUB / "verify_results.sh", *BENCHLOCK]
    assert "trusted: " in run(program=check).stdout
    Path("results/cpu/a $(b).tgz").write_bytes(min(Path().glob("results/cpu/*")).read_bytes()[:-9])
    assert "damaged: " in run(program=check, code=1).stdout
