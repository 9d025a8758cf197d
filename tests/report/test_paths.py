"""Nothing that is meant to be shared holds an absolute path or the name of a home folder."""

from pathlib import Path

import pytest

from benchlock.analysis.compare import matching
from benchlock.records.comparison import AbPlan, Pairing, StoredSide
from benchlock.report.formats import FORMATS, comparisons
from benchlock.report.html import report
from benchlock.report.layout import shareable
from made_up import write_run


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("path:/abs/models/x.gguf#Q4_0", "path:.../x.gguf#Q4_0"),
        ("dir:~/work/old/bin", "dir:.../bin"),
        ("cannot open '/home/ann lee/my models/x.gguf'", "cannot open '.../x.gguf'"),
        ("/home/o'neil/模型/x.gguf, and more", ".../x.gguf, and more"),
        ("/data/<user>/x.gguf ran at 5 tok/s", ".../x.gguf ran at 5 tok/s"),
        ("/opt/bin gave 5 tok/s", ".../bin gave 5 tok/s"),
        ("in /home/ann", "in ~"),
        ("in /Users/ann/", "in ~"),
        (r"C:\Users\Ann Lee\x.gguf", ".../x.gguf"),
        ("A=/a/b B=/c/d ./e", "A=.../b B=.../d ./e"),
        ("file:///srv/repo.git", ".../repo.git"),
        ("-I/a/b -DX=/c/d --lora /e/f -t 4", "-I.../b -DX=.../d --lora .../f -t 4"),
        ("""L="$HOME"/'a b'/c:/d/e ~/'f g'/'h i'""", "L=.../c:.../e .../'h i'"),
    ],
)
def test_a_path_is_shortened_to_its_last_name(text, shown):
    assert shareable(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "https://github.com/ggml-org/llama.cpp/discussions/15013",
        "http://<host>/a/b and http://[::1]:80/a/b",
        "hub:owner/Name/file.gguf ./x.gguf ../bundles/x.tar.gz",
        "147 / 285 / 300 tok/s, ts=3/1/1, ~195",
        "HTTP 404 at /v1/chat/completions, /api/ps or /health",
        "key SHA256:/ab/cd+/ef/gh//ij/kl",
        "chmod /sys/class/powercap/x",
    ],
)
def test_what_is_no_private_path_is_kept(text):
    assert shareable(text) == text


@pytest.mark.parametrize("is_ab", [False, True])
def test_no_format_holds_a_path_that_a_run_stored(is_ab):
    secret = "/srv/ann lee/private"
    cells = [{"args": ["--lora", f"{secret}/{n}.gguf"], "model": f"{secret}/m"} for n in "abc"]
    cells[2]["fault"] = f"cannot open {secret}/c.gguf"
    sides = {side: StoredSide(name=f"dir:{secret}/{side}") for side in ("base", "head")}
    ab_plan = AbPlan(sides=sides, pairings=[Pairing(base="c0", head="c1")], margin_percent=1)
    result = write_run(Path("r"), cells, name=f"{secret}/in.md", duel=ab_plan if is_ab else None)
    for name, weights in result.models.items():
        result.models[name] = weights.model_copy(update={"source": "path:../private/m.gguf"})
    shown = [report.Shown(f"{secret}/run", result), report.Shown(Path.home().name, result)]
    texts = [write(result) for form, write in FORMATS.items() if form not in ("table", "json")]
    texts.append(comparisons(result, [result], [matching.compare(result, result)], "md"))
    texts.append(report.render(shown, report.sections(shown)))
    assert [text for text in texts if "private" in text or "ann lee" in text] == []
    assert f"reproduce {Path.home().name}" not in texts[-1]
