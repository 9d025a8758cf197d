"""The fleet: one manifest on several hosts, each of which goes through the pipeline by itself."""

import json
import logging
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from benchlock.analysis.compare import matching
from benchlock.base import meter
from benchlock.base.errors import (
    NOT_GOOD,
    BadInputError,
    BenchlockError,
    MissingRequirementError,
    ending_of,
    error_for,
)
from benchlock.base.files import read_json, sha256_of, write_atomically
from benchlock.base.spelling import folded
from benchlock.bundle import signing
from benchlock.bundle.results import load
from benchlock.engines.process import on_parents_death
from benchlock.manifest import withheld
from benchlock.manifest.document import Document
from benchlock.manifest.fleet import Member
from benchlock.records.folder import FLEET, RunFolder
from benchlock.records.result import validate_result
from benchlock.report import fleet as fleet_table
from benchlock.report import formats, rendering
from benchlock.report.formats import Preview
from benchlock.run import destination, model_words, pipeline, servers
from benchlock.run.design import Design
from benchlock.run.finish import Outcome, finish
from benchlock.run.provide import provide
from benchlock.run.request import Request
from benchlock.runtimes import remote

log = logging.getLogger(__name__)
T = TypeVar("T")


def run_fleet(request: Request, members: Mapping[str, Member]) -> int:
    """Run the manifest on every host, print one table, and return the exit code."""
    # Bad input shows here, before any host is reached.
    if urls := [member.address for member in members.values() if member.way == "server"]:
        if named := next(filter(_is_server, request.what), None):
            raise BadInputError(
                f"{servers.plain_url(named)} and the host {urls[0]} are both servers. Name every "
                "server's URL after `run`, without --host and --fleet."
            )
        keyed = servers.key_variables(request.key_variables, urls)
        members = {
            name: member.model_copy(update={"api_key_env": keyed[member.address]})
            if member.address in keyed
            else member
            for name, member in members.items()
        }
        request = replace(request, key_variables=())
    document = Design().read(request)
    title = document.variant([], request.settings).name
    if request.key:
        signing.check_key(request.key.expanduser())
    top = destination.choose(request.out, title, ["fleet"], request.resume, FLEET)
    requests = {name: _host_request(request, name, members[name], top) for name in members}
    if request.dry_run:
        dry_runs = {name: partial(_preview, requests[name], document) for name in members}
        return _show_previews(_call_in_parallel(dry_runs), request.as_json)
    folders = {name: RunFolder(top.path / name) for name in members}
    tasks = {name: partial(_run_host, requests[name], document, folders[name]) for name in members}
    with destination.claimed(top):
        _mark_folder(request, document, top)
        endings = _call_in_parallel(tasks)
        if not request.resume and not any(run.plan_file.exists() for run in folders.values()):
            # No host began, so the command can be corrected and repeated with the same --out.
            (top.path / FLEET).unlink()
            return _exit_code(endings.values())
    return finish(request, _outcome(top, folders, endings, request.as_json))


def _is_server(word: str) -> bool:
    return servers.is_url(word) and not model_words.is_hub_name(word)


def _host_request(request: Request, name: str, member: Member, top: RunFolder) -> Request:
    if member.way == "docker" and request.runtime == "native":
        raise BadInputError(f"{name} is a Docker host. Drop --runtime {request.runtime}.")
    folder = RunFolder(top.path / name)
    request = replace(
        request,
        host=(name, member),
        out=folder.path,
        resume=folder.plan_file.exists(),
        hardware=member.hardware or request.hardware,
        gpus=request.gpus if member.gpu is None else [str(member.gpu)],
        image=member.image or request.image,
        allocations=[member] if member.way == "slurm" else [],
    )
    if member.way != "server":
        return request
    # The host's server stands in for whichever engine is asked for.
    only = [rule for rule in request.only if not folded(rule).startswith(("engine=", "device="))]
    request = replace(request, engines=(), prebuilt=False, only=only)
    return replace(request, hardware="cpu", gpus=(), image=None, runtime="native")


def _with_server(request: Request, document: Document) -> tuple[Request, Document]:
    """Return a host's request and manifest, completed with what its server says of itself."""
    assert request.host
    name, member = request.host
    if member.way != "server":
        return request, document
    url = servers.plain_url(member.address)
    manifest = document.variant([], request.settings, host=name)
    usual = [name for model in manifest.models.values() for name in model.names]
    is_named = member.models or any(model.served_as for model in manifest.models.values())
    try:
        server = servers.recognize(url, member.request_keys, has_model=bool(is_named or usual))
    except BenchlockError:
        if not (is_named or usual):
            raise
        # The launches meet the same trouble and record it, so that --resume can repeat them.
        return request, document
    server = replace(server, kind=member.kind or server.kind)
    if is_named or (usual and (server.kind if server.product else member.engine.kind) == "ollama"):
        if server.product:
            member = member.model_copy(update={"kind": server.kind, "address": server.url})
    else:
        wanted = usual if document.models else ()
        served = servers.choose_models([server], wanted, usual, may_generate=not request.dry_run)
        document = replace(document, servers=served)
    return replace(request, host=(name, member)), document


def _mark_folder(request: Request, document: Document, top: RunFolder) -> None:
    """Store a hash of what all hosts are asked, by which `--resume` notices a change."""
    model = ",".join([*request.further_words, *request.models]) or None
    choices = [document.manifest.as_written(), request.settings, model, request.only]
    plain = sha256_of([*choices, *request.axes.items(), *request.engines])
    # A short secret in --set could be guessed from a hash that has no key.
    keyed = withheld.keyed_hash(plain)
    if request.resume:
        before = read_json(top.path / FLEET)["asked_sha256"]
        # Release 0.1 stored the plain hash.
        if before != plain:
            destination.refuse_changed(top, "manifest or choice of tests", before, keyed)
    write_atomically(top.path / FLEET, json.dumps({"schema": 1, "asked_sha256": keyed}) + "\n")


def _preview(request: Request, document: Document) -> Preview:
    request, document = _with_server(request, document)
    with pipeline.planned(request, Design(), document) as plan:
        return plan.preview()


def _run_host(request: Request, document: Document, folder: RunFolder) -> None:
    assert request.host
    member = request.host[1]
    if request.resume and member.way == "docker" and not _is_complete(folder):
        with remote.connected(member.address) as engine:
            remote.rejoin(engine, folder)
    if not _is_complete(folder):
        request, document = _with_server(request, document)
        with pipeline.planned(request, Design(), document) as plan, provide(plan) as provisions:
            pipeline.measure_anywhere(provisions)


def _is_complete(folder: RunFolder) -> bool:
    if not folder.result_file.exists() or folder.damaged():
        return False
    try:
        result = validate_result(read_json(folder.result_file), folder.result_file)
        return all(cell.status != "failed" for cell in result.cells)
    except BadInputError:
        return False  # The result is damaged, and a resumed run writes it again.


def _exit_code(endings: Iterable[object], is_good: bool = True) -> int:
    """Return the first host's exit code if every host failed, and otherwise 0 or 1."""
    codes = [ending.exit_code if isinstance(ending, BenchlockError) else 0 for ending in endings]
    if all(codes):
        return codes[0]
    return 0 if is_good and not any(codes) else NOT_GOOD


def _show_previews(previews: Mapping[str, Preview | BenchlockError], as_json: bool) -> int:
    hosts: dict[str, Any] = {}
    for name, preview in previews.items():
        if isinstance(preview, BenchlockError):
            hosts[name] = {"error": str(preview)}
        elif as_json:
            hosts[name] = preview.model_dump(mode="json")
        else:
            print(formats.dry_run(preview.model_copy(update={"title": f"{name}: {preview.title}"})))
    if as_json:
        print(json.dumps({"hosts": hosts}, indent=1))
    return _exit_code(previews.values())


def _outcome(
    top: RunFolder,
    folders: Mapping[str, RunFolder],
    endings: Mapping[str, BenchlockError | None],
    as_json: bool,
) -> Outcome:
    results = {name: load(run.path) for name, run in folders.items() if run.plan_file.exists()}
    errors = {name: str(error) for name, error in endings.items() if error}
    if not results:
        return Outcome("", [], _exit_code(endings.values()), can_resume=True)
    comparisons = matching.across(list(results.values()))
    sheet = fleet_table.sheet_of(results, errors, comparisons)
    write_atomically(top.path / "comparison.md", rendering.as_markdown(sheet))
    answer = rendering.for_terminal(sheet)
    if len(folders) == 1 and not errors:
        answer = formats.FORMATS["table"](*results.values())
    if as_json:
        hosts = {
            name: {
                "folder": str(folder.path),
                "error": errors.get(name),
                "result": results[name].model_dump(mode="json") if name in results else None,
            }
            for name, folder in folders.items()
        }
        data = {"hosts": hosts, "comparisons": [pair.model_dump() for pair in comparisons]}
        answer = json.dumps(data, indent=1) + "\n"
    statuses = {cell.status for result in results.values() for cell in result.cells}
    outcome = Outcome(
        answer,
        [folder.path for name, folder in folders.items() if name not in errors],
        _exit_code(endings.values(), all(result.good for result in results.values())),
        notes=[f"Each host's run folder, and comparison.md, are in {top.path}"],
        can_resume=bool(errors) or "failed" in statuses,
    )
    return outcome if "ok" in statuses else replace(outcome, next_command=None)


def _call_and_send(name: str, task: Callable[[], object], pipe: Connection) -> None:
    """Run one host's task in a child process, and send its result or its error to the parent."""
    # If the parent is killed, this process dies too, and a remote run goes on by itself.
    on_parents_death(signal.SIGKILL)
    # An interruption comes once, from the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def add_host_name(record: logging.LogRecord) -> bool:
        record.msg = f"{name}: {record.getMessage()}"
        record.args = ()
        for key in meter.LINE:
            vars(record).pop(key, None)
        return True

    meter.ticks.handlers.clear()
    for handler in logging.getLogger("benchlock").handlers:
        handler.addFilter(add_host_name)
    try:
        pipe.send(task())
    except KeyboardInterrupt:
        return
    except Exception as error:  # noqa: BLE001
        failure = error_for(*ending_of(error))
        log.error("%s", failure)
        pipe.send(failure)


def _call_in_parallel(tasks: Mapping[str, Callable[[], T]]) -> dict[str, T | BenchlockError]:
    """Return what each task returns, or the error with which it ends, by the host's name."""
    context = multiprocessing.get_context("fork")
    processes = []
    waiting: dict[Any, str] = {}
    endings: dict[str, T | BenchlockError] = {}
    try:
        for name, task in tasks.items():
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=_call_and_send, args=(name, task, theirs)))
            processes[-1].start()
            theirs.close()
            waiting[ours] = name
            endings[name] = MissingRequirementError(f"The process for {name} was killed.")
        while waiting:
            ready: list[Any] = wait(waiting)
            for pipe in ready:
                name = waiting.pop(pipe)
                with suppress(EOFError):
                    endings[name] = pipe.recv()
    except KeyboardInterrupt:
        for process in processes:
            process.terminate()
        raise
    finally:
        for process in processes:
            process.join()
    return endings
