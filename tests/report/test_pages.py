"""The report and the site, in headless Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright
from test_normal import DECODE, READY, on_card

from benchlock.base.errors import BadInputError
from benchlock.base.files import sha256_of_file
from benchlock.records.comparison import AbPlan, Original, Pairing, Provenance, StoredSide
from benchlock.records.weights import Weights
from benchlock.report import bundles
from benchlock.report.html import site
from benchlock.report.html.saving import write_report
from made_up import EVERYTHING, write_run
from support import ROOT, lacking, new_key, run

HOSTILE = '=</svg></script><img src="//x.invalid/a" onerror="alert(1)">|\x1b[31m&amp;'
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        lacking("there is no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextmanager
def opened(browser, path, **options):
    """Fails on any console message, script error, or request for anything but a page."""
    page, faults = browser.new_page(**options), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on(
        "request",
        lambda r: (
            r.url.startswith("data:")
            or (r.url.startswith("file:") and r.is_navigation_request())
            or faults.append(r.url)
        ),
    )
    page.goto(Path(path).absolute().as_uri())
    yield page
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()
    assert faults == []


def report(*runs):
    write_report(list(map(Path, runs)), Path("r.html"), None, None, None)
    return "r.html"


@pytest.mark.slow
def test_a_report_has_every_part_and_no_invalid_figure(browser):
    result = write_run(Path("a"), EVERYTHING)
    write_run(Path("b"), EVERYTHING[:3], card="Another", rate=40)
    run("report", "a", "b", "--out", "r.html", "--charts", "charts")
    with opened(browser, "r.html", viewport=PHONE, color_scheme="dark") as page:
        assert page.locator("h2").all_inner_texts() == [
            *("At a glance", "Left out: these tests have no valid figure"),
            "Context and batch size",
            *("Latency against throughput", "Energy", "Share of the card's limit"),
            "Power, clocks and temperature",
        ]
        assert page.locator(".normal").first.bounding_box()["y"] < PHONE["height"]
        assert not page.locator("table:visible, dl:visible").count()
        page.get_by_text("All figures, and").click()
        assert page.locator("table:visible").count()
        first = page.locator(".charts figure").first
        assert all(
            each in first.text_content() for each in ("Made-up card · other", "Another · llama")
        )
        assert "GB/s of the card's 1000" in page.locator(".apart").inner_text()
        assert f"{result.cells[-1].metrics['decode_tok_s'].mean:.0f} ±" not in page.content()
        assert "throttled" in page.locator("figure").last.text_content()
        assert (
            first.locator("text.ink").first.evaluate("e => getComputedStyle(e).fill")
            == "rgb(232, 237, 242)"
        )
        outside = "s => s.getBBox().x + s.getBBox().width > 420"
        assert not any(each.evaluate(outside) for each in page.locator("svg").all())
        assert len(list(Path("charts").glob("*.svg"))) == page.locator("figure").count()


def test_a_bundles_report_names_its_signer_and_command_and_saves_its_charts(browser):
    bundle = min(ROOT.glob("results/cpu/*.tar.gz"))
    with opened(browser, report(bundle)) as page:
        page.get_by_text("Check it yourself").click()
        assert "example, key SHA256:" in page.locator("dl").inner_text()
        assert page.locator("pre").inner_text() == f"benchlock reproduce {bundle.name}"
        for kind in ("PNG", "SVG"):
            with page.expect_download() as download:
                page.get_by_text(f"Save {kind}").first.click()
            download.value.save_as(kind)
    png = Path("PNG").read_bytes()
    assert (png[1:4], int.from_bytes(png[16:20])) == (b"PNG", 1260)
    assert "Decode" in "".join(ElementTree.parse("SVG").getroot().itertext())
    Path("cut.tar.gz").write_bytes(bundle.read_bytes()[:-50])
    assert "truncated" in run("report", "cut.tar.gz", code=1).stderr


def test_an_abs_answer_is_its_changes(browser):
    sides = {"base": StoredSide(name="old"), "head": StoredSide(name=HOSTILE)}
    ab_plan = AbPlan(sides=sides, pairings=[Pairing(base="c0", head="c1")], margin_percent=1)
    write_run(Path("a"), [{"engine": "a"}, {"engine": "b", "speed": 1.2}], duel=ab_plan)
    with opened(browser, report("a"), viewport=PHONE) as page:
        assert "%, faster" in page.locator("figure").first.text_content()
        assert page.inner_text(".answers").startswith("The head is faster.")


def publish(name, signer, cells=({},), /, **more):
    key = Path(signer) if Path(signer).exists() else new_key(signer)
    result = write_run(Path(name), cells, **more)
    bundle = bundles.sign(Path(name), key, Path(f"results/x/{name}.tar.gz"))
    with Path("results/allowed_signers").open("a") as file:
        file.write(
            f"{signer} {key.with_suffix('.pub').read_text()}" if signer != "stranger" else ""
        )
    provenance = Provenance(
        run_id=result.run_id, bundle_sha256=sha256_of_file(bundle), fingerprint=None
    )
    metrics = {cell.id: cell.metrics for cell in result.cells}
    return Original(
        provenance=provenance,
        tolerance_percent=5,
        environment=result.environment,
        throttled=False,
        metrics=metrics,
    )


@pytest.mark.slow
def test_users_text_stays_text(browser):
    cells = [{"engine": HOSTILE, "model": HOSTILE, "args": [HOSTILE]}]
    cells.append(cells[0] | {"depth": 5, "fault": HOSTILE})
    publish("a", "ann", cells, card=HOSTILE, name=HOSTILE)
    site.build(Path("results"), Path("site"), None)
    for path in (report("a"), "site/index.html", *Path("site/runs").iterdir()):
        with opened(browser, path, viewport=PHONE) as page:
            assert HOSTILE.replace("\x1b", "\\x1b") in page.locator("main").text_content()
            assert not page.locator("img").count()


@pytest.mark.slow
def test_the_site_ranks_like_with_like_and_counts_other_signers(browser, caplog):
    first = publish("first", "ann", [{}, {"depth": 512}])
    publish("slow", "bob", card="Slow card", rate=30)
    publish("other-weights", "bob", sha256="2", rate=70)
    publish("again", "bob", original=first, rate=59.9)
    publish("and-again", "bob", original=first, rate=59.8)
    publish("herself", "ann", original=first, rate=59.7)
    publish("differs", "cat", original=first, rate=45)
    publish("too-easy", "dan", original=first.model_copy(update={"tolerance_percent": 50}), rate=44)
    faked = publish("unlisted", "stranger", rate=43).metrics
    publish("faked", "dan", original=first.model_copy(update={"metrics": faked}), rate=43)
    bundles.sign(Path("again"), Path("dan"), Path("results/x/zz-signed-twice.tar.gz"))
    Path("results/x/broken.tar.gz").write_bytes(b"x")

    assert site.build(Path("results"), Path("site"), None) == 9
    assert all(each in caplog.text for each in ("unknown signer", "damaged", "it is the run of"))
    assert len(list(Path("site/bundles").iterdir())) == 9
    with opened(browser, "site/index.html", viewport=PHONE) as page:
        boards = page.locator(".board:visible")
        rows = boards.first.locator("tbody tr:visible")
        assert (boards.count(), rows.count()) == (3, 8)
        assert (
            "by ann" in rows.first.inner_text(),
            rows.first.locator("td").last.inner_text(),
        ) == (True, "1 of 2")
        page.select_option("[name=card]", "Slow card")
        assert (boards.count(), rows.locator("td").first.inner_text()) == (1, "8")
        page.select_option("[name=card]", "")
        page.select_option("[name=sort]", "card")
        assert "Slow card" in rows.last.inner_text()
        rows.first.locator("a").click()
        assert "bob: 1 reproduced" in page.locator("dl").text_content()
        link = page.locator("a[download]").get_attribute("href")
    assert Path("site/runs", link).read_bytes() == Path("results/x/first.tar.gz").read_bytes()


@pytest.mark.slow
def test_the_site_names_a_model_by_its_source(browser):
    shutil.copytree(ROOT / "results", "results", ignore=shutil.ignore_patterns("runs"))
    site.build(Path("results"), Path("site"), None)
    with opened(browser, "site/index.html") as page:
        page.select_option("[name=model]", "SmolLM2-135M-Instruct (llama Q8_0, 134.52 M)")
        assert page.locator(".board:visible").count() >= 5


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("hub:owner/Name-GGUF/folder/name.gguf@main#Q8_0", "Name-GGUF"),
        ("hub:owner/Name@refs/pr/1", "Name"),
        ("ollama:gemma4:26b", "gemma4:26b"),
        ("path:~/models/mine.gguf#Q4_0", "mine.gguf"),
    ],
)
def test_weights_are_named_by_repository_tag_or_file(source, name):
    assert Weights(source=source, sha256="0" * 64, files=[], shape=None).name == name


@pytest.mark.slow
def test_a_site_replaces_only_a_site():
    shutil.copytree(ROOT / "results", "results", ignore=shutil.ignore_patterns("runs"))
    assert run("site").stdout == "site/index.html\n"
    Path("site/runs/stale.html").touch()
    site.build(Path("results"), Path("site"), None)
    assert Path("site/runs/stale.html").exists()
    with pytest.raises(BadInputError, match="something other than a site"):
        site.build(Path("results"), Path("results"), None)


def test_a_report_says_whether_it_is_normal_and_labels_a_prebuilt_binary(browser):
    for name, build in (("a", {}), ("b", READY)):
        Path(name).mkdir()
        result = on_card(DECODE, build=build).model_copy(update={"run_id": name})
        Path(name, "result.json").write_text(result.model_dump_json())
    with opened(browser, report("a", "b"), viewport=PHONE) as page:
        pinned, ready = page.locator(".normal").all_inner_texts()
        assert "Is this normal? Yes" in pinned
        assert "#1 tg128: normal" in pinned
        assert "Is this normal? Yes" in ready
        assert "conda-forge's prebuilt binary" in page.inner_text("header")
        assert "(prebuilt)" in page.locator("figure").first.text_content()
