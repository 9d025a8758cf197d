"""A server that answers as GitHub's REST API for releases is documented to.

The names of the files are those in the release workflows of llama.cpp and Ollama.
"""

import hashlib
import io
import re
import tarfile
from http.server import ThreadingHTTPServer

from standins.servers import Handler

LLAMA = "ggml-org/llama.cpp"
LLAMA_SUFFIXES = """ubuntu-x64 ubuntu-arm64 ubuntu-vulkan-x64 ubuntu-vulkan-arm64 macos-arm64
ubuntu-cuda-12.8-x64 ubuntu-cuda-13.5-x64 ubuntu-cuda-13.5-arm64 ubuntu-rocm-10.0-x64
ubuntu-sycl-fp16-x64 ubuntu-openvino-2026.4.1-x64""".split()


def tar_gz(files):
    """Return an archive of the files, each of which is given as its bytes or as a path."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            if isinstance(content, bytes):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                member.mode = 0o755
                archive.addfile(member, io.BytesIO(content))
            else:
                archive.add(content, name)
    return packed.getvalue()


def llama_files(tag, programs=None):
    """Return the files of a release of llama.cpp. Only the CPU's archive has the given programs."""
    files = {}
    for suffix in LLAMA_SUFFIXES:
        name = f"llama-{tag}-bin-{suffix}.tar.gz"
        held = programs if programs and suffix == "ubuntu-x64" else {"llama-bench": name.encode()}
        files[name] = tar_gz({f"llama-{tag}/{file}": held[file] for file in held})
        if "cuda" in suffix:
            folder = f"cudart-llama-{tag}-bin-{suffix}"
            files[f"cudart-{name}"] = tar_gz({f"{folder}/libcudart.so.12": b"cudart"})
    return files


class GitHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), GitHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.releases = {}
        self.files = {}
        self.downloads = []
        self.is_rate_limited = False
        self.cut_after = None

    def publish(self, repository, tag, files, commit="master", digests=True):
        assets = []
        for name, content in files.items():
            path = f"/{repository}/releases/download/{tag}/{name}"
            self.files[path] = content
            digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
            assets.append(
                {
                    "name": name,
                    "state": "uploaded",
                    "size": len(content),
                    "digest": digest if digests else None,
                    "browser_download_url": self.url + path,
                }
            )
        release = {
            "tag_name": tag,
            "target_commitish": commit,
            "draft": False,
            "prerelease": tag.startswith("b"),
            "assets": assets,
        }
        others = (old for old in self.releases.get(repository, []) if old["tag_name"] != tag)
        self.releases[repository] = [release, *others]


class GitHubHandler(Handler):
    def do_GET(self):  # noqa: N802
        github = self.server
        path = self.path.partition("?")[0]
        if path in github.files:
            return self.send_file(github.files[path])
        if github.is_rate_limited:
            headers = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1800000000}
            return self.answer({"message": "API rate limit exceeded"}, 403, headers)
        route = re.fullmatch(r"/repos/(.+?/.+?)/releases(/latest|/tags/(.+))?", path)
        releases = github.releases.get(route[1], []) if route else []
        if route and not route[2]:
            return self.answer(releases)
        for release in releases:
            if release["tag_name"] == route[3] or not (route[3] or release["prerelease"]):
                return self.answer(release)
        return self.answer({"message": "Not Found"}, 404)

    def send_file(self, content):
        wanted = re.fullmatch(r"bytes=(\d+)-\d*", self.headers["Range"] or "")
        start = int(wanted[1]) if wanted else 0
        self.server.downloads.append((self.path.rpartition("/")[2], start))
        cut_after, self.server.cut_after = self.server.cut_after, None
        headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
        self.answer(content[start:], 206 if wanted else 200, headers if wanted else {}, cut_after)
