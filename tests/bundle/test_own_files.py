"""Reports, charts, sites and bundles replace only what benchlock wrote itself."""

import shutil
from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError
from benchlock.base.files import write_atomically
from benchlock.report import bundles
from benchlock.report.html import site
from benchlock.report.html.saving import write_report
from made_up import write_run
from support import new_key

PAGE = Path("report.html")


@pytest.fixture
def key():
    write_run(Path("run"), [{}, {"depth": 512}])
    return new_key("key")


def report(charts=None):
    write_report([Path("run")], PAGE, charts, Path("key.pub"), "me")
    return PAGE.read_text(encoding="utf-8")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.usefixtures("key")
def test_a_report_replaces_an_earlier_one_but_no_edited_or_foreign_file():
    text = report(Path("charts"))
    PAGE.write_bytes(text.replace("\n", "\r\n").encode())
    assert report(Path("charts")) == text
    chart = min(Path("charts").iterdir())
    edits = [(PAGE, "<p>mine"), (PAGE, text.replace("<h1>", "<h1>My ")), (chart, "<svg/>")]
    for path, theirs in edits:
        path.write_text(theirs, encoding="utf-8")
        before = contents(".")
        with pytest.raises(BadInputError, match=path.name):
            report(Path("charts"))
        assert contents(".") == before
        path.unlink()


@pytest.mark.usefixtures("key")
def test_a_report_is_written_through_a_link():
    Path("www").mkdir()
    PAGE.symlink_to("www/index.html")
    assert report() == report() == Path("www/index.html").read_text(encoding="utf-8")
    assert PAGE.is_symlink()


def test_a_folder_is_reported_as_signed_only_by_its_own_bundle(key):
    bundles.sign(Path("run"), key, None)
    assert "me, key SHA256:" in report()
    write_run(Path("run"), [{}, {"depth": 512}])
    assert "SHA256:" not in report()


def test_a_resumed_run_replaces_only_its_own_bundle(key):
    bundle = bundles.sign(Path("run"), key, None)
    earlier = bundle.read_bytes()
    bundles.sign(Path("run"), new_key("second"), None, anew=True)
    assert bundle.read_bytes() != earlier
    write_run(Path("run"), [{}, {"depth": 512}])
    for theirs in (earlier, b"mine"):
        bundle.write_bytes(theirs)
        with pytest.raises(BadInputError, match="already exists"):
            bundles.sign(Path("run"), key, None, anew=True)
        assert bundle.read_bytes() == theirs


@pytest.mark.slow
def test_a_site_removes_its_stale_pages_and_nothing_else(key):
    def build(results):
        return site.build(Path(results), Path("site"), Path("key.pub"))

    bundle = bundles.sign(Path("run"), key, Path("site/results/a.tar.gz"))
    for name in ("CNAME", ".git/HEAD"):
        write_atomically(Path("site", name), "mine")
    assert build("site/results") == 1
    [page], [copy] = Path("site/runs").iterdir(), Path("site/bundles").iterdir()
    assert build("site/bundles") == 1
    for name in ("about.html", "runs/mine-0123456789ab.html", "bundles/mine.tar.gz"):
        write_atomically(Path("site", name), "mine")
    shutil.move(bundle, "site/kept.tar.gz")
    before = contents("site")
    assert build("site/results") == 0
    assert before.keys() - contents("site").keys() == {page, copy}

    Path("site/index.html").write_text("mine")
    with pytest.raises(BadInputError, match=r"index\.html"):
        build("site/results")
    assert Path("site/index.html").read_text() == "mine"
