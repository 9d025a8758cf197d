"""The commits that `bisect` takes, their clones, and builds that fail."""

import subprocess
from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import steps
from benchlock.builds.own_build import Checkout, OwnBuild
from benchlock.builds.revisions import Repository
from benchlock.manifest.engine import Engine
from benchlock.run.read import open_manifest
from support import ONCE, write_manifest

pytestmark = pytest.mark.usefixtures("empty_cache")


def git(repo, *words):
    names = ("-c", "user.name=n", "-c", "user.email=n@invalid")
    return subprocess.check_output(["git", "-C", repo, *names, *words], text=True).strip()


def commit(repo, script=""):
    (repo / "run.sh").write_text(script)
    (repo / "run.sh").chmod(0o755)
    git(repo, "add", ".")
    git(repo, "commit", "--allow-empty", "-qm", "change")
    return git(repo, "rev-parse", "HEAD")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(steps, "RETRY_PAUSE_S", 0)
    folder = tmp_path / "my repo"
    folder.mkdir()
    (tmp_path / "link").symlink_to(folder)
    git(folder, "init", "-qb", "main")
    return folder


def checkout(repo, at, command=("sh", "run.sh"), **keys):
    engine = {"kind": "command", "command": list(command), **keys}
    document = open_manifest(write_manifest(ONCE, model={"served_as": "m"}, engine=engine))
    return Checkout(Repository(repo), at, OwnBuild(document, "e", Engine(**engine)))


@pytest.mark.parametrize(
    ("word", "moved"),
    [
        ("~/my repo/run.sh", "CLONE/run.sh"),
        ("cd 'TOP/my repo' && make", "cd 'CLONE' && make"),
        (r"cd ~/my\ repo; ls ~/link/a", "cd CLONE; ls CLONE/a"),
        ('cd "$HOME"/link', 'cd "CLONE"'),
        ("-ITOP/link/include", "-ICLONE/include"),
        ("PATH=/bin:$HOME/link/bin", "PATH=/bin:CLONE/bin"),
        ("TOP/other/../link", "CLONE"),
        ("TOP/my repo2/run.sh", "TOP/my repo2/run.sh"),
        ("/mirrorTOP/link", "/mirrorTOP/link"),
        ("$PWD/link", "$PWD/link"),
    ],
)
def test_every_spelling_of_a_path_into_the_checkout_moves_to_the_clone(repo, word, moved):
    clone = checkout(repo, "0" * 40, ["sh", word.replace("TOP", str(repo.parent))])
    expected = moved.replace("TOP", str(repo.parent)).replace("CLONE", str(clone.folder))
    assert clone.engine.command == ["sh", expected]


def test_a_build_that_cleans_the_checkout_cleans_the_clone(repo):
    first = commit(repo)
    (repo / "untracked").write_text("work")
    checkout(repo, first, build=["sh", "-c", f"cd '{repo}' && git clean -fdq"]).build()
    assert (repo / "untracked").read_text() == "work"


def test_a_command_that_uses_nothing_of_the_commit_is_refused(repo):
    first = commit(repo)
    for command in (["sh", "run.sh"], ["sh", "-c", "exec ./run.sh"], ["true", "~/link"]):
        clone = checkout(repo, first, command)
        clone.build()
        clone.refuse_outside_program()
    for command in (["true"], ["sh", "/elsewhere/run.sh"]):
        with pytest.raises(BadInputError, match="every commit would run"):
            checkout(repo, first, command).refuse_outside_program()


def test_an_end_on_a_merged_branch_is_refused_with_the_fork_to_use(repo):
    fork = commit(repo)
    git(repo, "checkout", "-qb", "side")
    side = commit(repo, "side")
    git(repo, "checkout", "-q", "main")
    on_main = commit(repo)
    git(repo, "merge", "-q", "--no-ff", "-m", "merge", "side")
    with pytest.raises(BadInputError, match=fork[:12]):
        Repository(repo).history(side, "HEAD")
    assert Repository(repo).history("HEAD", fork) == [fork, on_main, git(repo, "rev-parse", "HEAD")]


def lasting_error(repo, good_script, script):
    build = {"build": ["sh", "run.sh"]}
    good = checkout(repo, commit(repo, good_script), **build)
    suspect = checkout(repo, commit(repo, script), **build)
    return steps.lasting_error(suspect.build, good.build_again)


@pytest.mark.parametrize(
    "script",
    [
        "echo 'cp: No space left on device'; seq 50; exit 1",
        "echo 'c++: fatal error: Killed signal terminated program cc1plus'; exit 1",
        "echo 'curl: (6) Could not resolve host: example.invalid'; exit 6",
        "kill -9 $$",
    ],
)
def test_a_fault_of_the_machine_is_not_held_against_a_commit(repo, script):
    with pytest.raises(MissingRequirementError):
        lasting_error(repo, "", script)


def test_a_failure_that_the_good_commit_shares_is_the_machines(repo):
    with pytest.raises(MissingRequirementError):
        lasting_error(repo, "exit 1", "exit 1")


def test_a_build_that_fails_once_is_tried_again(repo):
    seen = Path("seen").absolute()
    assert lasting_error(repo, "", f"[ -e '{seen}' ] || ! touch '{seen}'") is None


def test_a_compile_error_that_quotes_alarming_source_is_the_commits(repo):
    script = "echo 'a.c:7: error: expected ;'; echo '    7 | puts(\"out of memory\")'; exit 1"
    assert steps.first_error(lasting_error(repo, "", script)) == "a.c:7: error: expected ;"
